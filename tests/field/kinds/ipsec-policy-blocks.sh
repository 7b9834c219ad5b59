# shellcheck shell=bash
# truth: An IPsec policy on nuc3 blocks what it forwards to the server.
# ask: svc jira
# answer: located kernel-drop on nuc3
# says: an IPsec policy does not let them pass

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 ip xfrm policy add dst 10.5.124.202 dir fwd action block; }
mend() { on nuc3 ip xfrm policy flush; }
