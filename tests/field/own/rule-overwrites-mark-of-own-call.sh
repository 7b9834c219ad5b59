# shellcheck shell=bash
# truth: A rule replaces the whole mark, so a pod's call to itself through its Service is not masqueraded.
# ask: svc jira --from pod/jira-0
# answer: located no-masquerade on nuc3
# says: meta mark set 0x00000080

client() { on pod-jira-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 nft 'table ip vpn { chain mark_all { type filter hook forward priority mangle; meta mark set 0x80; }; }'; }
mend() { on nuc3 nft delete table ip vpn; }
