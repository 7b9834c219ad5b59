# shellcheck shell=bash
# truth: The only speaker has crashed, so nobody answers ARP for the load balancer's address.
# ask: svc jira --from here
# answer: not-announced
# says: Get the speaker running
# says: speaker-1 logged before it last ended
# says: failed to create memberlist

setup() {
    kubectl -n wittlesouth patch svc jira -p '{"spec": {"type": "LoadBalancer"}}'
    kubectl -n wittlesouth patch svc jira --subresource status --type merge \
        -p '{"status": {"loadBalancer": {"ingress": [{"ip": "10.10.0.240"}]}}}'
    on nuc1 ip addr add 10.10.0.240/32 dev eth0
    system_pod speaker-1 nuc1 '{"app": "metallb", "component": "speaker"}' metallb
    serve_logs nuc1
}

client() { on client "${FETCH[@]}" http://10.10.0.240:8082/; }
fault() {
    on nuc1 ip addr del 10.10.0.240/32 dev eth0
    echo '{"level":"error","msg":"failed to create memberlist","error":"bind: address already in use"}' >"$DIR/own-speaker-1.log"
    report speaker-1 crashed kube-system
    on client ip neigh flush all
}
mend() { on nuc1 ip addr add 10.10.0.240/32 dev eth0; }
