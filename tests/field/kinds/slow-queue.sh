# shellcheck shell=bash
# truth: A queue on nuc3 lets through only a trickle.
# ask: svc jira
# answer: located kernel-drop on nuc3
# says: the qdisc tbf of flannel.1

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 tc qdisc add dev flannel.1 root tbf rate 8bit burst 1600 limit 100000; }
mend() { on nuc3 tc qdisc del dev flannel.1 root; }
