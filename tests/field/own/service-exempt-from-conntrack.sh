# shellcheck shell=bash
# truth: A rule on nuc1 exempts the Service's port from conntrack, so kube-proxy's rules never see its packets.
# ask: svc jira --from node/nuc1
# answer: located missing-service-rules on nuc1
# says: tcp dport 8082 notrack

client() { on nuc1 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc1 nft 'table ip tuning { chain untracked { type filter hook output priority raw; tcp dport 8082 notrack; }; }'; }
mend() { on nuc1 nft delete table ip tuning; }
