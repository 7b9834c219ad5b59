# shellcheck shell=bash
# truth: The server has been stopped by a signal, and its kernel goes on answering handshakes.
# ask: svc jira
# answer: silent-backend on nuc3
# says: is stopped
# says: in its accept queue

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    kill -STOP "${PID_jira_0:?}"
    client || true
}
mend() { kill -CONT "${PID_jira_0:?}"; }
