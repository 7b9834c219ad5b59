# shellcheck shell=bash
# truth: A rule on nuc1 gives packets for nuc3's pods a source address that nobody has.
# ask: svc jira
# answer: misrouted on nuc1
# says: --to-source 192.0.2.77

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc1 iptables -t nat -I POSTROUTING -d 10.5.124.0/24 -j SNAT --to-source 192.0.2.77; }
mend() { on nuc1 iptables -t nat -D POSTROUTING 1; }
