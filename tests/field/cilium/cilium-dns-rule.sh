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
fault() { look_up_through_proxy '*.example'; }
mend() { remove_policies; }
