# shellcheck shell=bash
# truth: Every node's queue discards everything, so no probe gets as far as a queue.
# ask: addr 10.5.124.202:8082 --from node/nuc1
# answer: located neighbour-unreachable
# says: the qdisc pfifo of eth0 has dropped

# queue COMMAND [QDISC...]
queue() {
    local node
    for node in nuc1 nuc2 nuc3; do
        on "$node" tc qdisc "$1" dev eth0 root "${@:2}"
        on "$node" ip neigh flush dev eth0
    done
}

client() { on nuc1 "${FETCH[@]}" http://10.5.124.202:8082/; }
fault() { queue replace pfifo limit 0; }
mend() { queue del; }
