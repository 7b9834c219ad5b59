# shellcheck shell=bash
# truth: A rule drops large replies once they have the Service's port again.
# ask: svc jira
# answer: firewall on nuc1
# says: tcp sport 32760

client() { on nuc2 "${FETCH[@]}" http://10.10.0.11:32760/; }
fault() {
    on nuc1 nft 'table ip sizes { chain out { type filter hook postrouting priority 200; tcp sport 32760 meta length gt 1000 drop; }; }'
}
mend() { on nuc1 nft delete table ip sizes; }
