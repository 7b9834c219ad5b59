# shellcheck shell=bash
# truth: The client's URL has the pods' port, and the Service's is another.
# ask: http://jira.wittlesouth.svc.cluster.local:8082/ --from pod/app-0
# answer: no-such-port
# says: 8082 is the port of its pods. Have the client call port 80

client() { in_pod app-0 "${FETCH[@]}" http://jira.wittlesouth.svc.cluster.local:8082/; }
fault() {
    kubectl -n wittlesouth patch svc jira --type json -p '[{"op": "replace", "path": "/spec/ports/0/port", "value": 80}]'
}
mend() {
    kubectl -n wittlesouth patch svc jira --type json -p '[{"op": "replace", "path": "/spec/ports/0/port", "value": 8082}]'
}
