# shellcheck shell=bash
# truth: A rule on nuc3 blocks one pod. The links between the nodes work.
# ask: check
# answer: firewall on nuc3
# never says: 61909
# says: --dport 8082

client() { on nuc1 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 iptables -I FORWARD -d 10.5.124.202 -j DROP; }
mend() { on nuc3 iptables -D FORWARD 1; }
