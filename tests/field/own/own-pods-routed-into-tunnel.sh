# shellcheck shell=bash
# truth: A node's route to its own pods leads into the overlay.
# ask: svc jira
# answer: misrouted on nuc3
# says: 10.5.124.0/24 dev flannel.1

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 ip route replace 10.5.124.0/24 dev flannel.1; }
mend() { on nuc3 ip route replace 10.5.124.0/24 dev cni0 src 10.5.124.1; }
