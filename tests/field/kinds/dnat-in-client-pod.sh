# shellcheck shell=bash
# truth: A leftover rule in the client's pod sends the Service's address elsewhere.
# ask: svc jira --from pod/wittlesouth/app-0
# answer: misrouted on nuc1
# says: 10.5.124.99

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on pod-app-0 iptables -t nat -A OUTPUT -d 100.64.148.66 -j DNAT --to-destination 10.5.124.99; }
mend() { on pod-app-0 iptables -t nat -F OUTPUT; }
