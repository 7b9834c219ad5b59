#!/usr/bin/env bash
# What a CNI's agent does at each boot: a VXLAN overlay on the private network, as flannel lays it out.
set -euo pipefail
cd "$(dirname "$0")"
. ./common.sh
# shellcheck source=/dev/null
. $STATE/api

modprobe br_netfilter
sysctl --quiet net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
swapoff --all

# Vagrant configures the second card after the boot.
has_private_address() { [ -n "$(private_device)" ]; }
wait_until "the private network is up" has_private_address
if ((NUMBER == 1)); then
    ip address replace "$API_ADDRESS/24" dev "$(private_device)"
fi

ip link add flannel.1 up address "06:00:00:00:00:0$NUMBER" type vxlan id 1 dstport 8472 nolearning \
    local "$(node_address "$NUMBER")" dev "$(private_device)"
ip address add "$(pod_prefix "$NUMBER").0/32" dev flannel.1
for peer in $(seq "$NODES"); do
    if ((peer != NUMBER)); then
        gateway=$(pod_prefix "$peer").0
        bridge fdb add "06:00:00:00:00:0$peer" dev flannel.1 dst "$(node_address "$peer")" self permanent
        ip neighbour add "$gateway" lladdr "06:00:00:00:00:0$peer" dev flannel.1 nud permanent
        ip route add "$gateway/24" via "$gateway" dev flannel.1 onlink
    fi
done
