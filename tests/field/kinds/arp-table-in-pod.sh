# shellcheck shell=bash
# truth: An nftables table of the arp family drops everything in the server's pod.
# ask: svc jira
# answer: firewall on nuc3
# says: table arp guard

client() { on nuc1 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on pod-jira-0 nft 'table arp guard { chain in { type filter hook input priority 0; counter drop; }; }'
    on pod-jira-0 ip neigh flush dev eth0
    on nuc3 ip neigh flush dev cni0
}
mend() { on pod-jira-0 nft delete table arp guard; }
