# shellcheck shell=bash
# truth: kube-controller-manager hangs, so a pod that has become ready is in no EndpointSlice.
# ask: svc jira
# answer: no-endpoints
# says: no EndpointSlice lists it
# says: It has stopped renewing its Lease

controller_manager() { pgrep -f "kube-controller-manager --kubeconfig=$DIR/"; }

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    kubectl -n wittlesouth label pod jira-0 app=none --overwrite
    until [[ -z $(kubectl -n wittlesouth get endpointslice -l kubernetes.io/service-name=jira -o 'jsonpath={.items[*].endpoints[*]}') ]]; do sleep 0.1; done
    kill -STOP "$(controller_manager)"
    kubectl -n wittlesouth label pod jira-0 app=jira --overwrite
    report jira-0 running
    kubectl create -f - <<<'{"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "spec": {"renewTime": "2020-01-01T00:00:00.000000Z"},
        "metadata": {"namespace": "kube-system", "name": "kube-controller-manager"}}'
}
mend() { kill -CONT "$(controller_manager)"; }
