# shellcheck shell=bash
# truth: A leftover rule on nuc3 redirects the server's port to a proxy that is gone.
# ask: svc jira
# answer: misrouted on nuc3
# says: 3129

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 iptables -t nat -I PREROUTING -i flannel.1 -p tcp --dport 8082 -j REDIRECT --to-ports 3129; }
mend() { on nuc3 iptables -t nat -D PREROUTING 1; }
