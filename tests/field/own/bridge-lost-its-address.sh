# shellcheck shell=bash
# truth: nuc3's bridge has lost the address that is its pods' gateway.
# ask: svc jira
# answer: link-misconfigured on nuc3
# says: cni0 has lost its address

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 ip -4 address flush dev cni0; }
mend() { on nuc3 ip address add 10.5.124.1/24 dev cni0; }
