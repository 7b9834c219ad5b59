# shellcheck shell=bash
# report: https://github.com/hetznercloud/hcloud-cloud-controller-manager/issues/160
# truth: kube-proxy sends pods' calls to the load balancer's address straight to the ingress pod, which expects the balancer's PROXY header and closes them; publishing a host name in the Service's status in place of the address mends it.
# ask: request http://198.51.100.90/ --from pod/app-0
# answer: located http-error
# says: never reached the load balancer
# says: PROXY header
# pod: edge-0 nuc2 edge

# relay NAME HOST BIND SERVER
relay() {
    printf 'listen web\n timeout connect 2s\n timeout client 5s\n timeout server 5s\n bind %s\n server next %s\n' "$3" "$4" >"$DIR/own-$1.cfg"
    start "$1" "$2" haproxy -db -f "$DIR/own-$1.cfg"
}

publish() {
    kubectl -n wittlesouth patch svc edge --subresource status --type merge -p "{\"status\": {\"loadBalancer\": {\"ingress\": [$1]}}}"
}

setup() {
    kubectl -n wittlesouth apply -f - <<EOF
apiVersion: v1
kind: Service
metadata: {name: edge, annotations: {load-balancer.hetzner.cloud/uses-proxyprotocol: "true"}}
spec: {type: LoadBalancer, selector: {app: edge}, ports: [{port: 80, targetPort: 8000, nodePort: 30080}]}
EOF
    on upstream ip addr add 198.51.100.90/24 dev eth0
    relay edge pod-edge-0 ':8000 accept-proxy' 10.5.124.202:8082
    relay balancer upstream 198.51.100.90:80 '10.10.0.12:30080 send-proxy'
    mend
}

client() { on pod-app-0 "${FETCH[@]}" http://198.51.100.90/; }
fault() { publish '{"ip": "198.51.100.90"}'; }
mend() { publish '{"hostname": "balancer.example"}'; }
