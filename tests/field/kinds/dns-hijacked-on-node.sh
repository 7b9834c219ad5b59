# shellcheck shell=bash
# truth: A rule on nuc1 sends all its pods' DNS queries to the upstream, which does not know the cluster's names.
# ask: addr jira:8082 --from pod/wittlesouth/app-0
# answer: misrouted on nuc1
# says: 198.51.100.53

client() { in_pod app-0 "${FETCH[@]}" http://jira:8082/; }
fault() {
    on nuc1 iptables -t nat -I PREROUTING -i cni0 -p udp --dport 53 -j DNAT --to-destination 198.51.100.53
    on nuc1 conntrack -F
}
mend() { on nuc1 iptables -t nat -D PREROUTING 1; }
