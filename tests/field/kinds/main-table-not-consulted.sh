# shellcheck shell=bash
# truth: nuc3 has lost the routing rule that leads to the main table.
# ask: svc jira
# answer: no-route on nuc3
# says: no routing rule leads to the main table

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 ip rule add priority 100 fwmark 0x77 lookup 77 && on nuc3 ip rule del priority 32766; }
mend() { on nuc3 ip rule add priority 32766 lookup main; }
