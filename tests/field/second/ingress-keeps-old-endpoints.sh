# shellcheck shell=bash
# report: https://github.com/nginx/nginx-gateway-fabric/issues/5550
# truth: After a rollout the gateway's proxy never got the new endpoints and still calls the old pod's address, so it answers 502 although the Service is sound; restarting the proxy's pod mended it.
# ask: request http://10.10.0.240/boards --from here
# answer: located http-error
# says: its present endpoints
# pod: jira-1 nuc3 standby
# pod: gateway-0 nuc1 gateway

# haproxy stands in for the data plane, and an Ingress for the route. It reads the endpoints once, as it starts.
gateway() {
    local address
    address=$(kubectl -n wittlesouth get endpointslices -l kubernetes.io/service-name=jira -o 'jsonpath={..addresses[0]}')
    printf 'HTTP/1.0 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n' >"$DIR/own-502.http"
    cat >"$DIR/own-gateway.cfg" <<EOF
listen web
    mode http
    bind :8000
    retries 0
    timeout connect 1s
    timeout client 5s
    timeout server 5s
    errorfile 503 $DIR/own-502.http
    server jira $address:8082
EOF
    start gateway pod-gateway-0 haproxy -db -f "$DIR/own-gateway.cfg"
}

setup() {
    kubectl -n wittlesouth label pod gateway-0 app.kubernetes.io/name=nginx-gateway
    kubectl -n wittlesouth apply -f - <<EOF
apiVersion: v1
kind: Service
metadata: {name: edge}
spec: {type: LoadBalancer, selector: {app: gateway}, ports: [{port: 80, targetPort: 8000}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: boards}
spec:
  rules: [{http: {paths: [{path: /boards, pathType: Prefix, backend: {service: {name: jira, port: {number: 8082}}}}]}}]
EOF
    kubectl -n wittlesouth patch ingress boards --subresource status --type merge \
        -p '{"status": {"loadBalancer": {"ingress": [{"ip": "10.10.0.240"}]}}}'
    kubectl -n wittlesouth patch svc edge --subresource status --type merge \
        -p '{"status": {"loadBalancer": {"ingress": [{"ip": "10.10.0.240"}]}}}'
    on nuc1 ip addr add 10.10.0.240/32 dev eth0
    gateway
}

client() { on client "${FETCH[@]}" http://10.10.0.240/boards; }

fault() {
    replace_pod
    on client "${FETCH[@]}" --retry 10 --retry-delay 1 --retry-all-errors http://10.10.0.11:32760/
}

mend() {
    stop gateway
    sleep 0.2
    gateway
}
