# shellcheck shell=bash
# truth: The pods on nuc2 have lost their addresses, so no probe starts in a pod there.
# ask: svc jira
# answer: inconclusive
# says: no namespace on that node has its address

client() { on pod-shell-1 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    local pod
    for pod in pod-app-1 pod-coredns-0 pod-shell-1; do
        on "$pod" ip -4 address save dev eth0 >"$DIR/$pod.addresses"
        on "$pod" ip -4 route save default >"$DIR/$pod.routes"
        on "$pod" ip -4 address flush dev eth0
    done
}
mend() {
    local pod
    for pod in pod-app-1 pod-coredns-0 pod-shell-1; do
        on "$pod" ip address restore <"$DIR/$pod.addresses"
        on "$pod" ip route restore <"$DIR/$pod.routes"
    done
}
