# shellcheck shell=bash
# truth: The server's port has a stray address, which does no harm, and the server's own device is down.
# ask: svc jira
# answer: link-down on nuc3
# says: the device eth0 (pod jira-0) is down

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
setup() { on nuc3 ip address add 192.0.2.9/24 dev "$(port_of jira-0 nuc3)"; }
fault() { on pod-jira-0 ip link set eth0 down; }
mend() {
    on pod-jira-0 ip link set eth0 up
    on pod-jira-0 ip route replace default via 10.5.124.1
}
