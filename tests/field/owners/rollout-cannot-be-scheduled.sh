# shellcheck shell=bash
# truth: A rollout has changed the image, a password and the node selector, and no node fits the new pod.
# ask: svc jira
# answer: no-endpoints
# says: rolled out revision 2
# says: image went from none to jira:2
# says: env changed
# says: didn't match Pod's node affinity
# never says: hunter2

setup() { deploy_jira; }

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    kubectl -n wittlesouth patch deployment jira --type json -p '[{"op": "replace", "path": "/spec/strategy", "value": {"type": "Recreate"}},
        {"op": "add", "path": "/spec/template/spec/nodeSelector", "value": {"disk": "ssd"}},
        {"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "jira:2"},
        {"op": "add", "path": "/spec/template/spec/containers/0/env", "value": [{"name": "DB", "value": "hunter2"}]}]'
    kubectl -n wittlesouth label pod jira-0 app=retired --overwrite
    kubectl -n wittlesouth wait deployment jira --for jsonpath='.metadata.annotations.deployment\.kubernetes\.io/revision'=2
    kubectl -n wittlesouth wait deployment jira --for jsonpath=.status.updatedReplicas=1
    warn "$(kubectl -n wittlesouth get pod -l app=jira -o 'jsonpath={.items[0].metadata.name}')" FailedScheduling \
        "0/3 nodes are available: 3 node(s) didn't match Pod's node affinity/selector."
}
mend() { kubectl -n wittlesouth label pod jira-0 app=jira --overwrite; }
