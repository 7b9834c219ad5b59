# shellcheck shell=bash
# truth: A rule on nuc3 sends the server's packets to another port.
# ask: svc jira
# answer: misrouted on nuc3
# says: 9099

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 iptables -t nat -I PREROUTING -d 10.5.124.202 -p tcp -j DNAT --to-destination :9099; }
mend() { on nuc3 iptables -t nat -D PREROUTING 1; }
