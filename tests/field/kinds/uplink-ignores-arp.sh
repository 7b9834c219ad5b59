# shellcheck shell=bash
# truth: nuc3's uplink is set to answer no ARP.
# ask: svc jira --from node/nuc1
# answer: located neighbour-unreachable
# says: On nuc3, net.ipv4.conf.eth0.arp_ignore is 8, where its siblings have 0

client() { on nuc1 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on nuc3 sysctl -q net.ipv4.conf.eth0.arp_ignore=8
    # Otherwise nuc3's own request would tell nuc1 its MAC.
    on nuc3 ip neigh replace 10.10.0.11 dev eth0 lladdr "$(mac_of nuc1 eth0)"
    on nuc1 ip neigh flush dev eth0
}
mend() { on nuc3 sysctl -q net.ipv4.conf.eth0.arp_ignore=0; }
