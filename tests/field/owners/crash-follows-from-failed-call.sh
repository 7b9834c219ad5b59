# shellcheck shell=bash
# truth: The server exits because its database is gone, and its log says so.
# ask: svc jira --logs all
# answer: no-endpoints, no-endpoints
# says: postgres://SECRET@db.prod
# says: Service prod/db has no endpoints
# never says: hunter2

setup() { serve_logs nuc3; }

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    kubectl -n prod delete pod db-0
    crash_jira
}
mend() {
    start again pod-jira-0 "$LAB" serve jira-0 --tcp 0.0.0.0:8082
    report jira-0 running
}
