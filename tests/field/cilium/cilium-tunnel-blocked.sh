# shellcheck shell=bash source-path=SCRIPTDIR
# truth: A rule on the server's node drops the tunnel's packets.
# needs: LAB_CILIUM
# shares: in_place_of_kube_proxy
# ask: check
# answer: firewall on nuc3
# says: --dport 8472

# shellcheck source=../cilium.sh
. "$FIELD/cilium.sh"

client() { call_jira jira; }
fault() { on nuc3 iptables -I INPUT -p udp --dport 8472 -j DROP; }
mend() { on nuc3 iptables -D INPUT -p udp --dport 8472 -j DROP; }
