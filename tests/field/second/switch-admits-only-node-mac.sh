# shellcheck shell=bash
# report: https://github.com/k8snetworkplumbingwg/multus-cni/issues/660
# truth: The hypervisor's switch carries only the MAC of nuc3's own card on its port, so a pod's macvlan interface there, which has another, cannot be reached from other nodes; making the port promiscuous mended it.
# ask: addr 10.10.0.150:8080 --from node/nuc1
# answer: located neighbour-unreachable
# says: nuc3
# pod: camera-0 nuc3 camera

setup() {
    start camera pod-camera-0 "$LAB" serve camera-0 --tcp 0.0.0.0:8080
    attach camera-0 nuc3
}

client() { on nuc1 "${FETCH[@]}" http://10.10.0.150:8080/; }

fault() {
    local own
    own=$(on nuc3 ip -json link show eth0 | jq -r '.[0].address')
    on lan nft -f - <<EOF
table bridge hypervisor {
    chain from-guest { type filter hook prerouting priority 0; iifname port13 ether saddr != $own drop; }
    chain to-guest { type filter hook postrouting priority 0; oifname port13 ether daddr & 01:00:00:00:00:00 == 00:00:00:00:00:00 ether daddr != $own drop; }
}
EOF
    on nuc1 ip neigh flush to 10.10.0.150
}

mend() { on lan nft delete table bridge hypervisor; }
