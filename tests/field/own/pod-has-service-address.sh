# shellcheck shell=bash
# truth: The client's pod has the Service's address on its own device.
# ask: svc jira --from pod/app-0
# answer: duplicate-address on nuc1
# says: which pod wittlesouth/app-0 has on eth0

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on pod-app-0 ip address add 100.64.148.66/32 dev eth0; }
mend() { on pod-app-0 ip address del 100.64.148.66/32 dev eth0; }
