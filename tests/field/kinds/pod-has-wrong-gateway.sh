# shellcheck shell=bash
# truth: The server's default route leads to another pod, which does not forward.
# ask: svc jira
# answer: misrouted on nuc3
# says: default via 10.5.124.10

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on pod-shell-2 sysctl -q net.ipv4.ip_forward=0
    on pod-jira-0 ip route replace default via 10.5.124.10
}
mend() { on pod-jira-0 ip route replace default via 10.5.124.1; }
