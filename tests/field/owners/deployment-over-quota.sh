# shellcheck shell=bash
# truth: A quota keeps the Deployment from creating a pod.
# ask: svc jira
# answer: no-endpoints
# says: Deployment wittlesouth/jira, whose pods it selects, has none
# says: exceeded quota: few

setup() { deploy_jira; }

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    kubectl -n wittlesouth create quota few --hard pods=0
    kubectl -n wittlesouth patch quota few --subresource status --type merge -p '{"status": {"hard": {"pods": "0"}, "used": {"pods": "0"}}}'
    kubectl -n wittlesouth label pod jira-0 app=retired --overwrite
    kubectl -n wittlesouth delete pod -l app=jira
    kubectl -n wittlesouth wait deployment jira --for condition=ReplicaFailure
}
mend() { kubectl -n wittlesouth label pod jira-0 app=jira --overwrite; }
