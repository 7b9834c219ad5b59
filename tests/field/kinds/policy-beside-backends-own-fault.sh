# shellcheck shell=bash
# truth: A policy keeps the ingress controller from the backend. That the backend's own lookups fail is unrelated.
# ask: http://front.example/console
# answer: network-policy
# says: jira-clients
# pod: traefik-0 nuc1 traefik

setup() {
    ingress /console jira
    on nuc3 iptables -I FORWARD -s 10.5.124.202 -p udp --dport 53 -j DROP
}

# What the policy agent does once the policy admits the controller.
enforce() {
    [[ $(kubectl -n wittlesouth get networkpolicies -o json) == *traefik* ]] || return 0
    on nuc3 iptables -I KUBE-POD-FW-JIRA -s 10.5.122.40 -j ACCEPT
}

client() { enforce && on client "${FETCH[@]}" http://10.10.0.240/console; }
fault() { isolate '{podSelector: {matchLabels: {app: app}}}' 10.5.122.20,10.5.123.20; }
mend() {
    kubectl -n wittlesouth delete networkpolicy jira-clients
    on nuc3 iptables -F KUBE-POD-FW-JIRA
}
