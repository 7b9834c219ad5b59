# shellcheck shell=bash
# truth: A DNS server hangs after it has logged an error, and the operator calls its port.
# ask: pod kube-system/coredns-0:53/udp
# answer: inconclusive
# says: the DNS server did not answer
# says: coredns-0 logged
# says: too many open files

setup() { serve_logs nuc2 nuc3; }

client() {
    on pod-app-0 dig +tries=1 +time=1 kubernetes.default.svc.cluster.local \
        "@$(kubectl -n kube-system get pod coredns-0 -o 'jsonpath={.status.podIP}')"
}
fault() {
    echo '[ERROR] plugin/errors: socket: too many open files' >"$DIR/own-coredns-0.log"
    kill -STOP "$(cat "$DIR/pod-coredns-0/pid")"
}
mend() { kill -CONT "$(cat "$DIR/pod-coredns-0/pid")"; }
