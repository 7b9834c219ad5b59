# shellcheck shell=bash
# truth: The node of the only pod is gone, and its pod is still listed.
# ask: svc jira --nodes nuc1
# answer: located neighbour-unreachable on nuc1
# says: Node nuc3 is down or cut off
# says: has stopped reporting

client() { in_pod shell-0 "${FETCH[@]}" http://100.64.148.66:8082; }
fault() {
    on nuc3 ip link set eth0 down
    on nuc1 ip neigh flush dev eth0
    kubectl patch node nuc3 --subresource=status --type=merge -p '{"status":{"conditions":[{"type":"Ready","status":"Unknown"}]}}'
}
mend() { on nuc3 ip link set eth0 up; }
