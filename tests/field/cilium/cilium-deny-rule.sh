# shellcheck shell=bash source-path=SCRIPTDIR
# truth: A CiliumNetworkPolicy denies the client's calls to the server.
# needs: LAB_CILIUM
# shares: in_place_of_kube_proxy
# ask: http://jira:8082 --from pod/app-0
# answer: network-policy
# says: CiliumNetworkPolicy wittlesouth/guard denies
# says: egressDeny

# shellcheck source=../cilium.sh
. "$FIELD/cilium.sh"

client() { call_jira jira; }
fault() {
    add_policy CiliumNetworkPolicy '{"endpointSelector": {"matchLabels": {"app": "app"}}, "egress": [{"toEntities": ["all"]}],
        "egressDeny": [{"toEndpoints": [{"matchLabels": {"app": "jira"}}]}]}'
}
mend() { remove_policies; }
