# shellcheck shell=bash
# truth: A rule on nuc3 sends the server's packets to another pod, which answers.
# ask: svc jira
# answer: misrouted on nuc3
# says: 10.5.124.40
# pod: other-0 nuc3 other

setup() { start other pod-other-0 python3 -m http.server 8082 --directory /proc/sys/kernel/random; }

client() { [[ $(on pod-app-0 curl --silent --fail --max-time 2 http://100.64.148.66:8082/) == *jira* ]]; }
fault() { on nuc3 iptables -t nat -I PREROUTING -d 10.5.124.202 -p tcp -j DNAT --to-destination 10.5.124.40; }
mend() { on nuc3 iptables -t nat -D PREROUTING 1; }
