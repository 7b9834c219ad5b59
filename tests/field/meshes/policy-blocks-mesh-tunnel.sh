# shellcheck shell=bash source-path=SCRIPTDIR
# truth: A NetworkPolicy admits the application's port alone, and the mesh calls port 15008.
# needs: LAB_ZTUNNEL
# ask: request http://jira:8082 --from pod/app-0
# answer: network-policy
# says: jira-port
# says: 15008

# shellcheck source=../ambient.sh
. "$FIELD/ambient.sh"

setup() { ambient; }
client() { through_the_mesh jira; }
fault() {
    admit_port 8082
    # Its open tunnels would outlast the policy.
    start_ztunnel nuc1
}
mend() { kubectl -n wittlesouth patch netpol jira-port --type json -p '[{"op": "add", "path": "/spec/ingress/0/ports/-", "value": {"port": 15008}}]'; }
