# shellcheck shell=bash
# truth: The node's end of the server's veth has a smaller MTU than the pod's end.
# ask: svc jira
# answer: mtu on nuc3
# says: has the MTU 900, where its siblings have 1450
# world: routed

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 ip link set "$(port_of jira-0 nuc3)" mtu 900; }
mend() { on nuc3 ip link set "$(port_of jira-0 nuc3)" mtu 1450; }
