# shellcheck shell=bash
# truth: nuc1's route to nuc3's pods has two next hops, and both are wrong.
# ask: svc jira
# answer: misrouted on nuc1
# says: 10.5.124.0/24
# world: no-overlay

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc1 ip route replace 10.5.124.0/24 nexthop via 10.10.0.177 nexthop via 10.10.0.178; }
mend() { on nuc1 ip route replace 10.5.124.0/24 via 10.10.0.13; }
