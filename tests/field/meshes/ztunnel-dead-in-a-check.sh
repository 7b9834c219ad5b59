# shellcheck shell=bash source-path=SCRIPTDIR
# truth: One node's ztunnel is dead. The rest of the mesh works, and all of it does afterwards.
# needs: LAB_ZTUNNEL
# ask: check
# answer: sidecar on nuc3
# says: kube-system/ztunnel-nuc3

# shellcheck source=../ambient.sh
. "$FIELD/ambient.sh"

setup() {
    kill -KILL "${PID_jira_0:?}"
    serve jira pod-jira-0 8082
    ambient
    }

client() { on pod-app-0 "${WORKLOAD[@]}" call 100.64.148.66:8082; }
fault() { stop_ztunnel nuc3; }
mend() {
    start_ztunnel nuc3
    # A handshake shows nothing of a proxy, and an open connection that has carried data does.
    start pool pod-app-0 "${WORKLOAD[@]}" call_twice 100.64.148.66:8082 600
}
