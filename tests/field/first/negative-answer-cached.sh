# shellcheck shell=bash
# report: https://github.com/kubernetes/kubernetes/issues/71308
# truth: CoreDNS cached the NXDOMAIN that it gave while a Service was being recreated, and repeats it although the Service is back; it ends when the cache lets the answer go.
# ask: http://orders:8082 --from pod/app-0
# answer: located dns-server on nuc2 and nuc3
# says: cached from before

setup() { kubectl -n wittlesouth expose pod jira-0 --name orders --port 8082; }

client() { in_pod app-0 "${FETCH[@]}" http://orders:8082/; }

# Five minutes, so that the fault outlasts the question.
fault() {
    kubectl -n wittlesouth delete svc orders
    restart_dns 's/ttl 30$/ttl 300/; s/cache 30$/cache 300/'
    for replica in 10.5.123.53 10.5.124.53; do
        for type in A AAAA; do
            on pod-app-0 dig "@$replica" orders.wittlesouth.svc.cluster.local "$type" | grep NXDOMAIN
        done
    done
    setup
}

mend() { restart_dns 's/ttl 300$/ttl 5/; s/cache 300$/cache 5/'; }
