# shellcheck shell=bash source-path=SCRIPTDIR
# truth: A NetworkPolicy admits nobody to the server.
# needs: LAB_CILIUM
# shares: beside_kube_proxy
# ask: http://jira:8082 --from pod/app-0
# answer: network-policy
# says: wittlesouth/guard

# shellcheck source=../cilium.sh
. "$FIELD/cilium.sh"

client() { call_jira jira; }
fault() { add_policy NetworkPolicy '{"podSelector": {"matchLabels": {"app": "jira"}}, "policyTypes": ["Ingress"]}'; }
mend() { remove_policies; }
