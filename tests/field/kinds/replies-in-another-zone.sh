# shellcheck shell=bash
# truth: A rule on nuc1 puts what comes out of the tunnel in another conntrack zone, so replies are not translated back.
# ask: svc jira
# answer: located kernel-drop on nuc1
# says: -j CT --zone 7

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc1 iptables -t raw -A PREROUTING -i flannel.1 -j CT --zone 7; }
mend() { on nuc1 iptables -t raw -F PREROUTING; }
