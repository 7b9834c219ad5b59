# shellcheck shell=bash
# truth: Someone has scaled the Deployment to zero.
# ask: svc jira
# answer: no-endpoints
# says: Deployment wittlesouth/jira, whose pods it selects, is scaled to zero
# says: as by `kubectl scale`
# says: last acted on it at 20
# never says: nearest pod

setup() { deploy_jira; }

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    kubectl -n wittlesouth scale deployment jira --replicas 0
    kubectl -n wittlesouth label pod jira-0 app=jira-old --overwrite
    kubectl -n wittlesouth wait pod -l app=jira --for delete
    kubectl -n wittlesouth wait deployment jira --for jsonpath=.status.observedGeneration=2
}
mend() { kubectl -n wittlesouth label pod jira-0 app=jira --overwrite; }
