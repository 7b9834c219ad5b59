# shellcheck shell=bash
# truth: A leftover rule on nuc1 sends the NodePort to a container that is gone.
# ask: svc jira
# answer: misrouted on nuc1
# says: 10.5.122.99

client() { on client "${FETCH[@]}" http://10.10.0.11:32760/; }
fault() { on nuc1 iptables -t nat -I PREROUTING -p tcp --dport 32760 -j DNAT --to-destination 10.5.122.99:80; }
mend() { on nuc1 iptables -t nat -D PREROUTING 1; }
