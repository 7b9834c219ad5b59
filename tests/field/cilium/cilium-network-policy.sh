# shellcheck shell=bash source-path=SCRIPTDIR
# truth: A NetworkPolicy admits only the pods with app=shell.
# needs: LAB_CILIUM
# shares: in_place_of_kube_proxy
# ask: http://jira:8082 --from pod/app-0
# answer: network-policy
# says: NetworkPolicy wittlesouth/guard isolates pod jira-0
# says: Cilium on nuc3 dropped this packet for reason 133, no policy allows it

# shellcheck source=../cilium.sh
. "$FIELD/cilium.sh"

client() { call_jira jira; }
fault() { admit_only_shells; }
mend() { remove_policies; }
