# shellcheck shell=bash
# truth: One node's flanneld was started without --ip-masq.
# ask: http://shop.example --from pod/app-0
# answer: no-masquerade on nuc1
# says: flanneld masquerades only with --ip-masq. Add that
# says: ConfigMap kube-flannel-cfg has `"Network": "10.5.0.0/16"`
# never says: Check that

setup() {
    kubectl annotate node nuc1 --overwrite flannel.alpha.coreos.com/backend-type=vxlan
    kubectl -n kube-system create configmap kube-flannel-cfg --from-literal net-conf.json=$'{\n  "Network": "10.5.0.0/16"\n}'
    system_pod flannel-1 nuc1 '{"app": "flannel"}' kube-flannel-cfg --kube-subnet-mgr
    serve_logs nuc1
}

client() { in_pod app-0 "${FETCH[@]}" http://shop.example/; }
fault() { on nuc1 nft flush chain ip cni outbound; }
mend() { on nuc1 nft add rule ip cni outbound ip saddr 10.5.0.0/16 ip daddr != 10.5.0.0/16 masquerade; }
