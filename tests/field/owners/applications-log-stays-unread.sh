# shellcheck shell=bash
# truth: The server has crashed, and its log has a password.
# ask: svc jira
# answer: no-endpoints
# says: has crashed
# says: --logs all quotes it
# never says: postgres

setup() { serve_logs nuc3; }

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    kill "${PID_jira_0:?}"
    echo 'FATAL cannot open postgres://jira:hunter2@db.prod: dial tcp 100.64.0.254:5432: connect: connection refused' >"$DIR/own-jira-0.log"
    report jira-0 crashed
}
mend() {
    start again pod-jira-0 "$LAB" serve jira-0 --tcp 0.0.0.0:8082
    report jira-0 running
}
