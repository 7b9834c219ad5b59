# shellcheck shell=bash
# truth: The readiness probe calls a port that nothing serves, so the only pod never joins the Service.
# ask: svc jira
# answer: no-endpoints
# says: readiness probe of pod jira-0 calls port 8083, on which nothing listens
# says: The pod listens on 8082
# says: Unhealthy: Readiness probe failed

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    redeclare jira-0 '.spec.containers[0].readinessProbe = {httpGet: {path: "/", port: 8083}}'
    report jira-0 unready
    warn jira-0 Unhealthy 'Readiness probe failed: Get "http://10.5.124.202:8083/": dial tcp 10.5.124.202:8083: connect: connection refused'
}
mend() { report jira-0 running; }
