# shellcheck shell=bash
# truth: A rule on nuc1 drops what a client sends once its connection is open.
# ask: svc jira
# answer: inconclusive
# says: A firewall rule on nuc1 stops packets with data
# says: ct direction original

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on nuc1 nft 'table inet guard { chain forward { type filter hook forward priority -5; ct state established ct direction original drop; }; }'
}
mend() { on nuc1 nft delete table inet guard; }
