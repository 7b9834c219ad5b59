# shellcheck shell=bash
# truth: A leftover TPROXY rule on nuc3 hands the server's packets to a proxy that is gone.
# ask: svc jira
# answer: firewall on nuc3
# says: TPROXY

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 iptables -t mangle -I PREROUTING -d 10.5.124.202 -p tcp -j TPROXY --on-port 3129; }
mend() { on nuc3 iptables -t mangle -D PREROUTING 1; }
