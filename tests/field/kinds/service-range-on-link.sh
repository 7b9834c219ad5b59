# shellcheck shell=bash
# truth: The client's pod has a route that takes the Service range for its own link.
# ask: svc jira --from pod/wittlesouth/app-0
# answer: misrouted on nuc1
# says: 100.64.0.0/16

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on pod-app-0 ip route add 100.64.0.0/16 dev eth0; }
mend() { on pod-app-0 ip route del 100.64.0.0/16; }
