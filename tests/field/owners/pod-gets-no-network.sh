# shellcheck shell=bash
# truth: The CNI plugin has no address left for the pod.
# ask: pod jira-0:8082
# answer: pod-not-running
# says: Pod wittlesouth/jira-0 has no address
# says: FailedCreatePodSandBox
# says: no IP addresses available

setup() { serve_logs nuc3; }
client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    kubectl -n wittlesouth get pod jira-0 -o json | jq '{status}' >"$DIR/own-status.json"
    kubectl -n wittlesouth patch pod jira-0 --subresource status --type merge -p '{"status": {"phase": "Pending", "podIP": null, "podIPs": null, "conditions": []}}'
    warn jira-0 FailedCreatePodSandBox 'plugin type="flannel" failed (add): no IP addresses available in range set: 10.5.124.1-10.5.124.254'
}
mend() {
    kubectl -n wittlesouth patch pod jira-0 --subresource status --type merge --patch-file "$DIR/own-status.json"
}
