# shellcheck shell=bash
# truth: CoreDNS forwards to itself, detects the loop and exits.
# ask: dns jira.wittlesouth.svc.cluster.local --from pod/app-0
# answer: no-endpoints
# says: has crashed
# says: [FATAL] plugin/loop: Loop
# says: ConfigMap coredns has `forward . 127.0.0.1`

setup() { serve_logs nuc1 nuc2 nuc3; }

client() { in_pod app-0 "${FETCH[@]}" http://jira.wittlesouth.svc.cluster.local:8082/; }
fault() {
    restart_dns 's|forward . /etc/resolv.conf|forward . 127.0.0.1\n    loop|'
    kubectl -n kube-system create configmap coredns --from-file "$DIR/pod-coredns-0/Corefile"
    for pod in coredns-0 coredns-1; do
        until grep -q FATAL "$DIR/own-$pod.log"; do sleep 0.1; done
        redeclare $pod '.spec.volumes = [{name: "config-volume", configMap: {name: "coredns"}}] |
            .spec.containers[0].volumeMounts = [{name: "config-volume", mountPath: "/etc/coredns"}]' kube-system
        report $pod crashed kube-system
    done
}
mend() {
    restart_dns 's|forward . 127.0.0.1|forward . /etc/resolv.conf|'
    for pod in coredns-0 coredns-1; do report $pod running kube-system; done
}
