# shellcheck shell=bash
# truth: nuc3's neighbour entry for the server holds the MAC of another pod, which has lost its address.
# ask: svc jira
# answer: stale-neighbour on nuc3
# says: 10.5.124.202
# pod: idle-0 nuc3 idle

client() { on nuc1 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on pod-idle-0 sh -ec 'ip link set eth0 address 02:00:00:00:00:77; ip addr flush dev eth0'
    on nuc3 ip neigh replace 10.5.124.202 dev cni0 lladdr 02:00:00:00:00:77
}
mend() { on nuc3 ip neigh del 10.5.124.202 dev cni0; }
