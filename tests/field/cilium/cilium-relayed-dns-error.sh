# shellcheck shell=bash source-path=SCRIPTDIR
# truth: CoreDNS's upstream cannot be reached. Cilium's DNS proxy only passes its SERVFAIL on.
# needs: LAB_CILIUM
# shares: in_place_of_kube_proxy
# ask: dns shop.example --from pod/app-0
# answer: located dns-upstream
# says: gives SERVFAIL

# shellcheck source=../cilium.sh
. "$FIELD/cilium.sh"

client() { in_pod app-0 getent hosts shop.example; }
fault() {
    look_up_through_proxy '*'
    on upstream iptables-nft -I INPUT -p udp --dport 53 -j REJECT
}
mend() {
    on upstream iptables-nft -F INPUT
    remove_policies
}
