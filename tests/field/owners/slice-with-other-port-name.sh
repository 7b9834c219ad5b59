# shellcheck shell=bash
# truth: The Service's port was renamed, and its hand-written slice was not.
# ask: svc manual
# answer: no-endpoints
# says: a TCP port named http in manual-1

setup() {
    kubectl -n wittlesouth apply -f - <<EOF
apiVersion: v1
kind: Service
metadata: {name: manual}
spec: {clusterIP: 100.64.148.70, ports: [{name: http, port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: manual-1, labels: {kubernetes.io/service-name: manual}}
addressType: IPv4
ports: [{name: http, port: 8082}]
endpoints: [{addresses: [10.5.124.202]}]
EOF
}

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.70/; }
fault() {
    kubectl -n wittlesouth patch svc manual --type json -p '[{"op":"replace","path":"/spec/ports/0/name","value":"web"}]'
}
mend() {
    kubectl -n wittlesouth patch svc manual --type json -p '[{"op":"replace","path":"/spec/ports/0/name","value":"http"}]'
}
