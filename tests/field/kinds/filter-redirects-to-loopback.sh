# shellcheck shell=bash
# truth: A u32 filter on nuc3's tunnel redirects every packet to another device.
# ask: svc jira
# answer: misrouted on nuc3
# says: a TC filter on the ingress of flannel.1

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on nuc3 tc qdisc add dev flannel.1 ingress
    on nuc3 tc filter add dev flannel.1 ingress u32 match u32 0 0 action mirred egress redirect dev lo
}
mend() { on nuc3 tc qdisc del dev flannel.1 ingress; }
