# shellcheck shell=bash
# truth: The server has crashed, and its log has a password.
# ask: svc jira
# answer: no-endpoints
# says: has crashed
# says: --logs all quotes it
# never says: postgres

setup() { serve_logs nuc3; }

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { crash_jira; }
mend() {
    start again pod-jira-0 "$LAB" serve jira-0 --tcp 0.0.0.0:8082
    report jira-0 running
}
