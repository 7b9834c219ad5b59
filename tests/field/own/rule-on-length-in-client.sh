# shellcheck shell=bash
# truth: A rule in the client's pod drops the large packets that come in.
# ask: svc jira --from pod/app-0
# answer: firewall on nuc1
# says: a firewall rule in pod app-0

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on pod-app-0 iptables-nft -A INPUT -m length --length 1000: -j DROP; }
mend() { on pod-app-0 iptables-nft -F INPUT; }
