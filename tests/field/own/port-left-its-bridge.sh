# shellcheck shell=bash
# truth: The server's port is no longer in the node's bridge.
# ask: svc jira
# answer: link-misconfigured on nuc3
# says: is not a port of the bridge cni0

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 ip link set "$(port_of jira-0 nuc3)" nomaster; }
mend() {
    on nuc3 ip link set "$(port_of jira-0 nuc3)" master cni0
    on nuc3 ip link set "$(port_of jira-0 nuc3)" type bridge_slave hairpin on
}
