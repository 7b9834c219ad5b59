# shellcheck shell=bash
# truth: The CNI has given a second pod the address of the first.
# ask: svc jira
# pod: twin nuc3 other
# answer: duplicate-address on nuc3
# says: pod wittlesouth/jira-0
# says: pod wittlesouth/twin
# says: 10.5.124.202

client() { in_pod shell-0 "${FETCH[@]}" http://10.5.124.202:8082; }
fault() {
    on pod-twin sh -ec 'ip addr flush dev eth0; ip addr add 10.5.124.202/24 dev eth0; ip route add default via 10.5.124.1'
    kubectl -n wittlesouth patch pod twin --subresource=status --type=merge -p '{"status":{"podIP":"10.5.124.202","podIPs":[{"ip":"10.5.124.202"}]}}'
    on nuc3 ip neigh replace 10.5.124.202 dev cni0 nud reachable lladdr "$(on pod-twin ip -br link show eth0 | awk '{print $3}')"
}
mend() {
    kubectl -n wittlesouth delete pod twin --force
    on pod-twin ip link delete eth0
    on nuc3 ip neigh flush dev cni0
    on pod-shell-2 ip neigh flush dev eth0
}
