# shellcheck shell=bash
# truth: A rule rejects a node's own large packets to the NodePort, before they are translated.
# ask: svc jira
# answer: firewall on nuc1
# says: drops full-size packets

client() { on nuc1 "${FETCH[@]}" --header "X-Padding: $(printf %03000d 0)" http://10.10.0.12:32760/; }
fault() {
    on nuc1 nft 'table ip sizes { chain out { type filter hook output priority raw; tcp dport 32760 meta length gt 1000 reject; }; }'
}
mend() { on nuc1 nft delete table ip sizes; }
