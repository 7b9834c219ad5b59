# shellcheck shell=bash
# report: https://github.com/kubernetes/kubernetes/issues/132516
# truth: A chain that an older kube-proxy left on nuc3 still jumps to an endpoint's chain, so once that pod is replaced every iptables-restore fails on deleting it and the node keeps the old rules; the leftover chain must go.
# ask: svc jira -n wittlesouth --from here
# answer: stale-service-rules on nuc3
# says: It fails to write its rules
# says: kube-proxy-2 logged, unlike pod kube-proxy-
# says: CHAIN_DEL failed
# pod: jira-1 nuc3 standby

setup() {
    local endpoint
    serve_logs nuc1 nuc2 nuc3
    kubectl -n wittlesouth patch svc jira -p '{"spec": {"type": "LoadBalancer", "externalTrafficPolicy": "Local"}}'
    kubectl -n wittlesouth patch svc jira --subresource status --type merge \
        -p '{"status": {"loadBalancer": {"ingress": [{"ip": "10.10.0.240"}]}}}'
    on nuc3 ip addr add 10.10.0.240/32 dev eth0
    endpoint=$(on nuc3 iptables-save -t nat | awk '/--to-destination 10.5.124.202:8082/ {print $2}')
    on nuc3 iptables -t nat -N KUBE-XLB-Q7MZ3TJW5RDK2HVA
    on nuc3 iptables -t nat -A KUBE-XLB-Q7MZ3TJW5RDK2HVA -j "$endpoint"
}

client() { on client "${FETCH[@]}" http://10.10.0.240:8082/; }
fault() { replace_pod; }

# The lab's kube-proxy tries again only after an hour, so it is restarted.
mend() {
    on nuc3 iptables -t nat -F KUBE-XLB-Q7MZ3TJW5RDK2HVA
    on nuc3 iptables -t nat -X KUBE-XLB-Q7MZ3TJW5RDK2HVA
    kill -KILL "${PID_kube_proxy_2:?}"
    start proxy nuc3 kube-proxy --config "$DIR/kube-proxy-2.json"
}
