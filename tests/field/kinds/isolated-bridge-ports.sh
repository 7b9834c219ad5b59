# shellcheck shell=bash
# truth: The ports of two pods on nuc3 are isolated, so their bridge passes nothing between them.
# ask: svc jira --from pod/wittlesouth/peer-0
# answer: located kernel-drop on nuc3
# says: has `isolated on`
# pod: peer-0 nuc3 peer

isolation() {
    for pod in jira-0 peer-0; do on nuc3 bridge link set dev "$(port_of "$pod" nuc3)" isolated "$1"; done
}

client() { on pod-peer-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { isolation on; }
mend() { isolation off; }
