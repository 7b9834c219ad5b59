# shellcheck shell=bash source-path=SCRIPTDIR
# truth: The client's ztunnel has not heard of the Service's pod, so it has nowhere to send the call.
# needs: LAB_ZTUNNEL
# ask: request http://100.64.148.66:8082 --from pod/app-0
# answer: sidecar on nuc1
# says: no healthy upstream
# says: kube-system/ztunnel-nuc1

# shellcheck source=../ambient.sh
. "$FIELD/ambient.sh"

setup() { ambient; }
client() { through_the_mesh 100.64.148.66; }
fault() { start_ztunnel nuc1 'del(.workloads[] | select(.name == "jira-0"))'; }
mend() { start_ztunnel nuc1; }
