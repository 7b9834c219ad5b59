# shellcheck shell=bash source-path=SCRIPTDIR
# truth: A DNS rule leaves the Service's name out, so Cilium's proxy answers REFUSED in CoreDNS's name.
# needs: LAB_CILIUM
# shares: in_place_of_kube_proxy
# ask: http://jira:8082 --from pod/app-0
# answer: network-policy
# says: CiliumNetworkPolicy wittlesouth/guard lets
# says: *.example
# says: answered REFUSED in the server's name

# shellcheck source=../cilium.sh
. "$FIELD/cilium.sh"

client() { call_jira jira; }
fault() {
    add_policy CiliumNetworkPolicy '{"endpointSelector": {"matchLabels": {"app": "app"}}, "egress": [
        {"toEndpoints": [{"matchLabels": {"app": "jira"}}]},
        {"toEndpoints": [{"matchLabels": {"k8s:io.kubernetes.pod.namespace": "kube-system"}}],
            "toPorts": [{"ports": [{"port": "53", "protocol": "ANY"}], "rules": {"dns": [{"matchPattern": "*.example"}]}}]}]}'
}
mend() { remove_policies; }
