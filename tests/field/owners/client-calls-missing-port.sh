# shellcheck shell=bash
# truth: The Service's port was changed, and the client still calls the old one.
# ask: addr 100.64.148.66:8082 --from pod/app-0
# answer: no-such-port
# says: Service wittlesouth/jira has no TCP port 8082
# says: It has 80
# says: kubectl-patch

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    kubectl -n wittlesouth patch svc jira --type json -p '[{"op": "replace", "path": "/spec/ports/0/port", "value": 80}]'
}
mend() {
    kubectl -n wittlesouth patch svc jira --type json -p '[{"op": "replace", "path": "/spec/ports/0/port", "value": 8082}]'
}
