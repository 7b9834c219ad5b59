# shellcheck shell=bash
# truth: A rule on nuc1 marks the server's port, and a routing rule sends that mark to a table that discards it.
# ask: svc jira
# answer: no-route on nuc1
# says: table 90

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on nuc1 iptables -t mangle -A PREROUTING -p tcp --dport 8082 -j MARK --or-mark 0x20
    on nuc1 ip route add blackhole default table 90
    on nuc1 ip rule add priority 900 fwmark 0x20/0x20 lookup 90
}
mend() { on nuc1 ip rule del priority 900; }
