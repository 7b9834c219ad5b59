# shellcheck shell=bash source-path=SCRIPTDIR
# truth: The switch's port toward nuc3 has an MTU of 1400. Cilium's is on the routes, and its devices have 1500.
# needs: LAB_CILIUM
# shares: in_place_of_kube_proxy
# ask: svc jira
# answer: mtu
# says: a connection would send 1450

# shellcheck source=../cilium.sh
. "$FIELD/cilium.sh"

# Given more time, the call gets through with smaller segments.
client() { call_jira jira --max-time 3; }
fault() { on lan ip link set port13 mtu 1400; }
mend() { on lan ip link set port13 mtu 1500; }
