# shellcheck shell=bash source-path=SCRIPTDIR
# truth: A NetworkPolicy keeps the client out. A watch judges its real calls.
# needs: LAB_CILIUM
# shares: in_place_of_kube_proxy
# ask: watch pod app-0 --duration 25s
# answer: network-policy
# says: wittlesouth/guard

# shellcheck source=../cilium.sh
. "$FIELD/cilium.sh"

client() { call_jira jira; }
fault() { admit_only_shells; }
mend() { remove_policies; }
