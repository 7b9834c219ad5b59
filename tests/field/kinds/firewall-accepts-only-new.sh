# shellcheck shell=bash
# truth: A firewall on nuc3 accepts new connections to the server, and not their later packets.
# ask: svc jira
# answer: firewall on nuc3
# says: ESTABLISHED

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
setup() { on nuc3 iptables -I FORWARD -s 198.19.0.0/24 -j DROP; }
fault() { on nuc3 iptables -I FORWARD -d 10.5.124.202 -m conntrack --ctstate ESTABLISHED -j DROP; }
mend() { on nuc3 iptables -D FORWARD 1; }
