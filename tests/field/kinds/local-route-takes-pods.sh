# shellcheck shell=bash
# truth: A route of the type local makes nuc1 keep the packets for nuc3's pods.
# ask: svc jira
# answer: misrouted on nuc1
# says: local 10.5.124.0/24

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc1 ip route add local 10.5.124.0/24 dev lo; }
mend() { on nuc1 ip route del local 10.5.124.0/24 dev lo; }
