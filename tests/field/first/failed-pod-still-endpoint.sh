# shellcheck shell=bash
# report: https://github.com/kubernetes/kubernetes/issues/109414
# truth: A pod that has failed stays a ready endpoint, and its address now belongs to a pod of another namespace, which gets a share of the Service's connections; the failed pod's endpoint must go.
# ask: svc tracker -n wittlesouth --from pod/app-0
# answer: stale-endpoint
# says: lists pod tracker-old
# says: belongs to pod prod/db-0

# The Service has no selector, since this controller no longer has the bug.
slice() {
    kubectl -n wittlesouth apply -f - <<EOF
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: tracker-m4q9d, labels: {kubernetes.io/service-name: tracker}}
addressType: IPv4
ports: [{name: "", port: 8082}]
endpoints:
- {addresses: [10.5.124.202], nodeName: nuc3, conditions: {ready: true}, targetRef: {kind: Pod, namespace: wittlesouth, name: jira-0}}
$1
EOF
}

setup() {
    kubectl -n wittlesouth apply -f - <<EOF
apiVersion: v1
kind: Service
metadata: {name: tracker}
spec: {clusterIP: 100.64.0.82, ports: [{port: 8082}]}
EOF
    slice ''
}

client() { for _ in {1..12}; do on pod-app-0 "${FETCH[@]}" http://100.64.0.82:8082/ || return; done; }

# 10.5.124.30 is the address of prod/db-0.
fault() {
    kubectl -n wittlesouth run tracker-old --image none --overrides '{"spec": {"nodeName": "nuc3", "terminationGracePeriodSeconds": 0}}'
    kubectl -n wittlesouth patch pod tracker-old --subresource status --type merge \
        -p '{"status": {"phase": "Failed", "reason": "OutOfmemory", "podIP": "10.5.124.30", "podIPs": [{"ip": "10.5.124.30"}]}}'
    slice '- {addresses: [10.5.124.30], nodeName: nuc3, conditions: {ready: true}, targetRef: {kind: Pod, namespace: wittlesouth, name: tracker-old}}'
}

mend() {
    kubectl -n wittlesouth delete pod tracker-old
    slice ''
}
