# shellcheck shell=bash
# truth: nuc3's uplink has the flag NOARP.
# ask: svc jira
# answer: link-misconfigured on nuc3
# says: eth0 has the flag NOARP

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 ip link set eth0 arp off; }
mend() { on nuc3 ip link set eth0 arp on; }
