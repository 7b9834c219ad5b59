# shellcheck shell=bash
# truth: The server takes long to start, and its pod has no readiness probe.
# ask: svc jira
# answer: not-listening on nuc3
# says: It has no readiness probe, so it counts as ready before it listens
# says: --logs all

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    kill "${PID_jira_0:?}"
    report jira-0 running
}
mend() { start again pod-jira-0 "$LAB" serve jira-0 --tcp 0.0.0.0:8082; }
