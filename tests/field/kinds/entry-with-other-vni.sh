# shellcheck shell=bash
# truth: nuc1's forwarding entry for nuc3 has another VNI.
# ask: svc jira
# answer: overlay-misconfigured on nuc1
# says: VNI 7

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc1 bridge fdb replace 06:00:00:00:7c:01 dev flannel.1 dst 10.10.0.13 vni 7 self permanent; }
mend() { on nuc1 bridge fdb replace 06:00:00:00:7c:01 dev flannel.1 dst 10.10.0.13 self permanent; }
