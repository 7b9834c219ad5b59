# shellcheck shell=bash
# truth: nuc1's tunnel sends from an address that the node does not have.
# ask: svc jira
# answer: overlay-misconfigured on nuc1
# says: 10.10.0.77

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc1 ip link set flannel.1 type vxlan local 10.10.0.77; }
mend() { on nuc1 ip link set flannel.1 type vxlan local 10.10.0.11; }
