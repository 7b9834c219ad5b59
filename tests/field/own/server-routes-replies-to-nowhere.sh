# shellcheck shell=bash
# truth: A route in the server's pod sends its replies to one node's pods to a gateway that is not there.
# ask: svc jira --from pod/app-0
# answer: misrouted on nuc3
# says: `10.5.122.0/24 via 10.5.124.177 dev eth0` in pod jira-0

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on pod-jira-0 ip route add 10.5.122.0/24 via 10.5.124.177; }
mend() { on pod-jira-0 ip route del 10.5.122.0/24; }
