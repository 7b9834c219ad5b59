# shellcheck shell=bash
# truth: A route of the type throw on nuc1 hides nuc3's pods.
# ask: svc jira
# answer: no-route on nuc1
# says: throw

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc1 ip route add throw 10.5.124.200/29; }
mend() { on nuc1 ip route del throw 10.5.124.200/29; }
