# shellcheck shell=bash
# truth: The server's sidecar refuses its configuration and exits, and its redirect stays.
# ask: svc jira
# answer: sidecar on nuc3
# says: container istio-proxy of pod wittlesouth/jira-0 logged
# says: unknown keyword 'lisen'
# says: has the annotation `traffic.sidecar.istio.io/includeInboundPorts: *`

setup() {
    redeclare jira-0 '.spec.containers += [{name: "istio-proxy", image: "none"}] |
        .metadata.annotations["traffic.sidecar.istio.io/includeInboundPorts"] = "*"'
    serve_logs nuc3
}

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    echo 'lisen inbound' >"$DIR/own-sidecar.cfg"
    on pod-jira-0 haproxy -db -f "$DIR/own-sidecar.cfg" >"$DIR/own-jira-0.log" 2>&1 || true
    on pod-jira-0 iptables -t nat -A PREROUTING -p tcp -j REDIRECT --to-ports 15006
}
mend() { on pod-jira-0 iptables -t nat -F PREROUTING; }
