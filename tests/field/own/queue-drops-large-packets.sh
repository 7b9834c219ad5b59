# shellcheck shell=bash
# truth: A shaper on nuc1's uplink has a burst that is smaller than a full-size packet.
# ask: svc jira
# answer: kernel-drop on nuc1
# says: the root qdisc of eth0 is tbf

client() { on pod-app-0 "${FETCH[@]}" --header "X-Padding: $(printf %03000d 0)" http://100.64.148.66:8082/; }
fault() { on nuc1 tc qdisc replace dev eth0 root tbf rate 1gbit burst 1000 limit 99999; }
mend() { on nuc1 tc qdisc del dev eth0 root; }
