# shellcheck shell=bash
# truth: An nftables chain on the egress hook of nuc3's bridge drops the server's port.
# ask: svc jira
# answer: firewall on nuc3
# says: tcp dport 8082

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on nuc3 nft 'table netdev edge { chain late { type filter hook egress device cni0 priority 0; tcp dport 8082 drop; }; }'
}
mend() { on nuc3 nft delete table netdev edge; }
