# shellcheck shell=bash
# truth: A rule on nuc3 drops the packets that carry data to the server.
# ask: svc jira
# answer: inconclusive
# says: A firewall rule on nuc3 stops packets with data
# says: --tcp-flags PSH PSH

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 iptables -I FORWARD -d 10.5.124.202 -p tcp --tcp-flags PSH PSH -j DROP; }
mend() { on nuc3 iptables -D FORWARD 1; }
