# shellcheck shell=bash source-path=SCRIPTDIR
# truth: The agent on the client's node is dead, and the server has moved to another port. kube-proxy has followed, but pods' calls are Cilium's.
# needs: LAB_CILIUM
# shares: beside_kube_proxy
# ask: svc svc/jira --from pod/app-0
# answer: stale-service-rules on nuc1
# says: delete pod cilium-nuc1
# never says: kube-proxy

# shellcheck source=../cilium.sh
. "$FIELD/cilium.sh"

client() { call_jira jira; }
fault() {
    stop_cilium nuc1
    kill -KILL "${PID_jira_0:?}"
    start jira pod-jira-0 "$LAB" serve jira-0 --tcp 0.0.0.0:8083
    kubectl -n wittlesouth patch service jira --type json -p '[{"op": "replace", "path": "/spec/ports/0/targetPort", "value": 8083}]'
}
mend() { mend_cilium; }
