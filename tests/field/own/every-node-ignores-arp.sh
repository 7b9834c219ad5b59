# shellcheck shell=bash
# truth: One setting, rolled out to every node, keeps them all from answering ARP.
# ask: addr 10.5.124.202:8082 --from node/nuc1
# answer: located neighbour-unreachable
# says: arp_ignore is 8, where the default is 0

# ignore VALUE
ignore() {
    local node
    for node in nuc1 nuc2 nuc3; do
        on "$node" sysctl -q "net.ipv4.conf.eth0.arp_ignore=$1"
        on "$node" ip neigh flush dev eth0
    done
}

client() { on nuc1 "${FETCH[@]}" http://10.5.124.202:8082/; }
fault() { ignore 8; }
mend() { ignore 0; }
