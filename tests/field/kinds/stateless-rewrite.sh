# shellcheck shell=bash
# truth: A rule on nuc3 rewrites the destination port without NAT.
# ask: svc jira
# answer: located misrouted on nuc3
# says: tcp dport set 9099

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on nuc3 nft 'table ip fiddle { chain early { type filter hook prerouting priority -310; tcp dport 8082 tcp dport set 9099; }; }'
}
mend() { on nuc3 nft delete table ip fiddle; }
