# shellcheck shell=bash source-path=SCRIPTDIR
# truth: The ztunnel of the server's node is dead, so nothing listens on the tunnel's port.
# needs: LAB_ZTUNNEL
# ask: request http://jira:8082 --from pod/app-0
# answer: sidecar on nuc3
# says: port 15008
# says: kube-system/ztunnel-nuc3

# shellcheck source=../ambient.sh
. "$FIELD/ambient.sh"

setup() { ambient; }
client() { through_the_mesh jira; }
fault() { stop_ztunnel nuc3; }
mend() { start_ztunnel nuc3; }
