# shellcheck shell=bash
# truth: nuc3's route to nuc1's pods locks a tiny MTU, and ICMP is filtered in the server's pod.
# ask: svc jira
# answer: mtu
# says: the firewall in pod jira-0 on nuc3 drops the ICMP error

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on nuc3 ip route change 10.5.122.0/24 via 10.5.122.0 dev flannel.1 onlink mtu lock 600
    on pod-jira-0 iptables -A INPUT -p icmp -j DROP
}
mend() { on pod-jira-0 iptables -F INPUT; }
