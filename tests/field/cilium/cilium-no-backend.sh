# shellcheck shell=bash source-path=SCRIPTDIR
# truth: The Service's selector matches no pod.
# needs: LAB_CILIUM
# shares: in_place_of_kube_proxy
# ask: svc jira
# answer: no-endpoints
# says: app=jria

# shellcheck source=../cilium.sh
. "$FIELD/cilium.sh"

client() { call_jira jira; }
select_app() { kubectl -n wittlesouth patch service jira -p "{\"spec\": {\"selector\": {\"app\": \"$1\"}}}"; }
fault() { select_app jria; }
mend() { select_app jira; }
