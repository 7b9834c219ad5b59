# shellcheck shell=bash
# truth: The server's bridge port on nuc3 learns no MAC, and gets no flooded frames.
# ask: svc jira
# answer: located kernel-drop on nuc3
# says: has `flood off`

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on nuc3 bridge link set dev "$(port_of jira-0 nuc3)" learning off flood off
    on nuc3 bridge fdb del "$(mac_of pod-jira-0 eth0)" dev "$(port_of jira-0 nuc3)" master
}
mend() { on nuc3 bridge link set dev "$(port_of jira-0 nuc3)" learning on flood on; }
