# shellcheck shell=bash
# truth: Another host on the LAN has nuc3's address, and the other nodes have learnt its MAC.
# ask: svc jira
# answer: duplicate-address
# says: 02:00:00:00:00:99

client() { on nuc1 "${FETCH[@]}" http://100.64.148.66:8082/; }

fault() {
    on lan ip link add port99 up master switch type veth peer name twin address 02:00:00:00:00:99 netns "$PREFIX-far"
    on far sh -ec 'ip addr add 10.10.0.13/32 dev twin; ip link set twin up
        ip route add 10.10.0.11 dev twin; ip route add 10.10.0.12 dev twin'
    # It wins each race for the nodes' neighbour entries.
    claim twin far twin 10.10.0.13
    on nuc2 ping -c 1 -W 1 10.10.0.13 || true
    sleep 1
}

mend() {
    stop twin
    on lan ip link del port99
    for node in nuc1 nuc2; do on "$node" ip neigh flush dev eth0; done
}
