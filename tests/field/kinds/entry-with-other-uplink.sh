# shellcheck shell=bash
# truth: nuc1's forwarding entry for nuc3 names a device that does not lead to the other nodes.
# ask: svc jira
# answer: overlay-misconfigured on nuc1
# says: has the uplink side

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on nuc1 ip link add side type veth peer side2
    on nuc1 ip link set side up
    on nuc1 ip link set side2 up
    on nuc1 bridge fdb replace 06:00:00:00:7c:01 dev flannel.1 dst 10.10.0.13 via side self permanent
}
mend() { on nuc1 bridge fdb replace 06:00:00:00:7c:01 dev flannel.1 dst 10.10.0.13 self permanent; }
