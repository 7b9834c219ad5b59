# shellcheck shell=bash
# truth: nuc3's bridge has another address than its pods' gateway.
# ask: svc jira
# answer: neighbour-unreachable on nuc3
# says: has 10.5.124.254/24 in its place

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on nuc3 ip address flush dev cni0
    on nuc3 ip address add 10.5.124.254/24 dev cni0
    on pod-jira-0 ip neigh flush dev eth0
}
mend() { on nuc3 ip address add 10.5.124.1/24 dev cni0; }
