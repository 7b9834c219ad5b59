# shellcheck shell=bash
# truth: A netdev rule on nuc3 forwards what the tunnel receives to the uplink.
# ask: svc jira
# answer: misrouted on nuc3
# says: fwd

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on nuc3 nft 'table netdev tap { chain copy { type filter hook ingress device flannel.1 priority 0; tcp dport 8082 fwd to eth0; }; }'
}
mend() { on nuc3 nft delete table netdev tap; }
