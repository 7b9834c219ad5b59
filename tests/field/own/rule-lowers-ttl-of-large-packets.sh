# shellcheck shell=bash
# truth: A rule gives the server's large packets a TTL of 1.
# ask: svc jira
# answer: kernel-drop on nuc3
# says: ip ttl set 1
# never says: Set the MTU

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on pod-jira-0 nft 'table ip sizes { chain out { type filter hook output priority mangle; meta length gt 1000 ip ttl set 1; }; }'
}
mend() { on pod-jira-0 nft delete table ip sizes; }
