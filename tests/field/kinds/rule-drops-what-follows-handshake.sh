# shellcheck shell=bash
# truth: A rule on nuc3 drops the packets that carry data to the server.
# ask: svc jira
# answer: firewall on nuc3
# says: PSH
# known failure: probes end at the handshake, so it is healthy

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 iptables -I FORWARD -d 10.5.124.202 -p tcp --tcp-flags PSH PSH -j DROP; }
mend() { on nuc3 iptables -D FORWARD 1; }
