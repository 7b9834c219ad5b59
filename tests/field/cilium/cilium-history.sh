# shellcheck shell=bash source-path=SCRIPTDIR
# truth: A NetworkPolicy keeps the client out. Monitors have seen its calls fail.
# needs: LAB_CILIUM
# shares: in_place_of_kube_proxy
# ask: history
# answer: located network-policy
# says: for reason 133, no policy allows it

# shellcheck source=../cilium.sh
. "$FIELD/cilium.sh"

client() { call_jira jira; }
fault() { admit_only_shells; }
mend() { remove_policies; }
