# shellcheck shell=bash
# truth: The client's tcp_rmem is 4096, so its transfers take a round trip for every few kilobytes.
# ask: request http://100.64.148.66:8082/own-page --from pod/app-0
# answer: slow on nuc1
# says: limited by its receive window
# says: tcp_rmem is 4096 4096 4096
# says: its siblings' is

setup() {
    head -c 400000 /dev/zero >"$DIR/own-page"
    kill "${PID_jira_0:?}"
    start jira pod-jira-0 python3 -m http.server 8082 --directory "$DIR"
}
client() { on pod-app-0 "${WORKLOAD[@]}" fill_window 100.64.148.66:8082 /own-page; }
fault() { on pod-app-0 sysctl -q net.ipv4.tcp_rmem='4096 4096 4096'; }
mend() { on pod-app-0 sysctl -q net.ipv4.tcp_rmem="$(on pod-app-1 sysctl -n net.ipv4.tcp_rmem)"; }
