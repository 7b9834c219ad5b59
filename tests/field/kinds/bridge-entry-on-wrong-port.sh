# shellcheck shell=bash
# truth: A static entry of nuc3's bridge sends the server's MAC to another pod's port.
# ask: svc jira
# answer: located kernel-drop on nuc3
# says: a static entry of the bridge
# pod: peer-0 nuc3 peer

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 bridge fdb replace "$(mac_of pod-jira-0 eth0)" dev "$(port_of peer-0 nuc3)" master static sticky; }
mend() { on nuc3 bridge fdb del "$(mac_of pod-jira-0 eth0)" dev "$(port_of peer-0 nuc3)" master; }
