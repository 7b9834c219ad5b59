# shellcheck shell=bash
# report: https://github.com/metallb/metallb/issues/345
# truth: nuc3's kube-proxy has a wrong --hostname-override, so it takes no endpoint for local and drops traffic for a Service with externalTrafficPolicy Local whose pod is on that very node; correcting the name mended it.
# ask: svc jira -n wittlesouth --from here
# answer: stale-service-rules on nuc3
# says: kube-proxy-2 has the argument `--hostname-override=nuc2`, unlike pod kube-proxy-
# never says: delete pod
# says: ConfigMap kube-proxy has `clusterCIDR: 10.5.0.0/16`, and was last written by kubectl-create

setup() {
    kubectl -n wittlesouth patch svc jira -p '{"spec": {"type": "LoadBalancer", "externalTrafficPolicy": "Local"}}'
    kubectl -n wittlesouth patch svc jira --subresource status --type merge \
        -p '{"status": {"loadBalancer": {"ingress": [{"ip": "10.10.0.240"}]}}}'
    on nuc3 ip addr add 10.10.0.240/32 dev eth0
    kubectl -n kube-system create configmap kube-proxy --from-literal config.conf=$'clusterCIDR: 10.5.0.0/16\nbindAddress: 0.0.0.0'
    for index in 0 1 2; do
        redeclare "kube-proxy-$index" '.spec.volumes = [{name: "config", configMap: {name: "kube-proxy"}}] |
            .spec.containers[0].volumeMounts = [{name: "config", mountPath: "/config"}]' kube-system
    done
    serve_logs nuc1 nuc2 nuc3
}

client() { on client "${FETCH[@]}" http://10.10.0.240:8082/; }

# Another node's name, since this kube-proxy waits for its Node to exist.
fault() {
    redeclare kube-proxy-2 '.spec.containers[0].args = ["--hostname-override=nuc2"]' kube-system
    restart_proxy nuc3 '.hostnameOverride = "nuc2"'
}
mend() { restart_proxy nuc3 .; }
