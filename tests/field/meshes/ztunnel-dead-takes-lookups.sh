# shellcheck shell=bash source-path=SCRIPTDIR
# truth: The client's lookups are redirected to its node's ztunnel, which is dead. CoreDNS is sound.
# needs: LAB_ZTUNNEL
# ask: dns db.prod --from pod/app-0
# answer: sidecar on nuc1
# says: port 15053
# says: kube-system/ztunnel-nuc1

# shellcheck source=../ambient.sh
. "$FIELD/ambient.sh"

setup() { ambient; }
client() { in_pod app-0 timeout 2 getent hosts db.prod; }
fault() { stop_ztunnel nuc1; }
mend() { start_ztunnel nuc1; }
