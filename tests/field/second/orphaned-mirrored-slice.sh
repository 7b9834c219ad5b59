# shellcheck shell=bash
# report: https://github.com/kubernetes/kubernetes/issues/103804
# truth: While the Service had no selector its Endpoints were mirrored into a second EndpointSlice, which nothing updates now that the selector is back, so a share of the connections goes to a deleted pod's address; that slice must be deleted.
# ask: svc jira -n wittlesouth --from pod/app-0
# answer: stale-endpoint
# says: jira-w8k2t
# pod: jira-1 nuc3 standby

# What the mirroring controller left behind.
setup() {
    local owner
    owner=$(kubectl -n wittlesouth get endpoints jira -o 'jsonpath={.metadata.uid}')
    kubectl -n wittlesouth apply -f - <<EOF
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: jira-w8k2t
  labels: {kubernetes.io/service-name: jira, endpointslice.kubernetes.io/managed-by: endpointslicemirroring-controller.k8s.io}
  ownerReferences: [{apiVersion: v1, kind: Endpoints, name: jira, uid: $owner, controller: true}]
addressType: IPv4
ports: [{name: "", port: 8082}]
endpoints:
- {addresses: [10.5.124.202], nodeName: nuc3, conditions: {ready: true}, targetRef: {kind: Pod, namespace: wittlesouth, name: jira-0}}
EOF
}

client() { for _ in {1..16}; do on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/ || return; done; }
fault() { replace_pod; }
mend() { kubectl -n wittlesouth delete endpointslice jira-w8k2t; }
