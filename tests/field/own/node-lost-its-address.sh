# shellcheck shell=bash
# truth: nuc3 has lost the address of its uplink, as when a DHCP lease runs out.
# ask: svc jira
# answer: link-misconfigured on nuc3
# says: eth0 has lost its address

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on nuc3 ip -4 address flush dev eth0
    on nuc1 ip neigh flush dev eth0
}
mend() {
    on nuc3 ip address add 10.10.0.13/24 dev eth0
    on nuc3 ip route add default via 10.10.0.1
}
