# shellcheck shell=bash
# truth: The server's bridge has a small MTU. A node's first call to its own NodePort stalls, though ICMP reports that.
# ask: svc jira --from node/nuc1
# answer: inconclusive
# says: Linux may keep the size
# world: no-overlay

# The kernel remembers the smaller size for later connections.
client() {
    local status=0
    on nuc1 "${FETCH[@]}" --header "X-Padding: $(printf %03000d 0)" http://10.10.0.11:32760/ || status=$?
    on nuc1 ip route flush cache
    return "$status"
}
fault() { on nuc3 ip link set cni0 mtu 900; }
mend() { on nuc3 ip link set cni0 mtu 1500; }
