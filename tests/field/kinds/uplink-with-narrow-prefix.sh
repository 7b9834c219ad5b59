# shellcheck shell=bash
# truth: nuc3's address has the prefix /32, and its default route is gone with its subnet.
# ask: svc jira
# answer: link-misconfigured on nuc3
# says: 10.10.0.13/32

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on nuc3 ip address del 10.10.0.13/24 dev eth0
    on nuc3 ip address add 10.10.0.13/32 dev eth0
}
mend() {
    on nuc3 ip address del 10.10.0.13/32 dev eth0
    on nuc3 ip address add 10.10.0.13/24 dev eth0
    on nuc3 ip route add default via 10.10.0.1
}
