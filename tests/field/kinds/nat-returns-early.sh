# shellcheck shell=bash
# truth: A rule on nuc1 accepts the Service's packets in the nat table before the proxy's rules see them.
# ask: svc jira
# answer: located missing-service-rules on nuc1
# says: -d 100.64.148.66/32 -j ACCEPT

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc1 iptables -t nat -I PREROUTING -d 100.64.148.66 -j ACCEPT; }
mend() { on nuc1 iptables -t nat -D PREROUTING 1; }
