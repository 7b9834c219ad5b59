# shellcheck shell=bash
# truth: A rule on nuc1 gives the node's own packets a TTL of 1.
# ask: svc jira --from node/nuc1
# answer: kernel-drop on nuc1
# says: `oifname "flannel.1" ip ttl set 1` in chain out of table ip tether

client() { on nuc1 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc1 nft 'table ip tether { chain out { type filter hook postrouting priority mangle; oifname flannel.1 ip ttl set 1; }; }'; }
mend() { on nuc1 nft delete table ip tether; }
