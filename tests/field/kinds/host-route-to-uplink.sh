# shellcheck shell=bash
# truth: A /32 route on nuc1 sends one pod's address to the uplink.
# ask: svc jira
# answer: misrouted on nuc1
# says: 10.5.124.202/32 dev eth0

client() { on nuc1 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc1 ip route add 10.5.124.202/32 dev eth0; }
mend() { on nuc1 ip route del 10.5.124.202/32 dev eth0; }
