# shellcheck shell=bash
# truth: A rule on nuc1 replaces the whole mark, and with it the bit by which kube-proxy masquerades.
# ask: svc jira --from node/nuc2
# answer: located no-masquerade on nuc1
# says: meta mark set 0x00000080

client() { on nuc2 "${FETCH[@]}" http://10.10.0.11:32760/; }
fault() { on nuc1 nft 'table ip vpn { chain mark_all { type filter hook forward priority mangle; meta mark set 0x80; }; }'; }
mend() { on nuc1 nft delete table ip vpn; }
