# shellcheck shell=bash
# truth: The pod's own firewall drops the kubelet's probe, so the pod is not ready.
# ask: svc jira
# answer: no-endpoints, firewall on nuc3
# says: Readiness probe failed
# says: dport 8082

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on pod-jira-0 iptables -A INPUT -p tcp --dport 8082 -j DROP
    redeclare jira-0 '.spec.containers[0].readinessProbe = {tcpSocket: {port: "web"}}'
    report jira-0 unready
    warn jira-0 Unhealthy 'Readiness probe failed: dial tcp 10.5.124.202:8082: i/o timeout'
    export -f report
    start prober nuc3 bash -c "until ${FETCH[*]} http://10.5.124.202:8082/; do :; done; report jira-0 running"
}
mend() { on pod-jira-0 iptables -F INPUT; }
