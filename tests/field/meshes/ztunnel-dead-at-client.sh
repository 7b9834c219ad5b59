# shellcheck shell=bash source-path=SCRIPTDIR
# truth: The ztunnel of the client's node is dead, and its pods' redirects stay.
# needs: LAB_ZTUNNEL
# ask: request http://100.64.148.66:8082 --from pod/app-0
# answer: sidecar on nuc1
# says: kube-system/ztunnel-nuc1

# shellcheck source=../ambient.sh
. "$FIELD/ambient.sh"

setup() { ambient; }
client() { through_the_mesh 100.64.148.66; }
fault() { stop_ztunnel nuc1; }
mend() { start_ztunnel nuc1; }
