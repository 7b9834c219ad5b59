# shellcheck shell=bash
# truth: An nftables chain on the ingress hook of nuc3's uplink drops the tunnel's port.
# ask: svc jira
# answer: located kernel-drop on nuc3
# says: `udp dport 8472 drop` in chain early

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on nuc3 nft 'table netdev edge { chain early { type filter hook ingress device eth0 priority 0; udp dport 8472 drop; }; }'
}
mend() { on nuc3 nft delete table netdev edge; }
