# shellcheck shell=bash
# truth: An nftables rule in the server's pod drops every segment that is pushed.
# ask: svc jira
# answer: inconclusive
# says: A firewall rule in pod jira-0 on nuc3 stops packets with data
# says: tcp flags psh

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on pod-jira-0 nft 'table inet guard { chain input { type filter hook input priority 0; tcp dport 8082 tcp flags psh drop; }; }'
}
mend() { on pod-jira-0 nft delete table inet guard; }
