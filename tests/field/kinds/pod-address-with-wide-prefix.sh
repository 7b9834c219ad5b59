# shellcheck shell=bash
# truth: A pod's address has the prefix /8, so it looks for every pod on its own link.
# ask: addr 10.5.124.202:8082 --from pod/app-0
# answer: misrouted on nuc1
# says: 10.0.0.0/8

# prefix OLD NEW
prefix() {
    on pod-app-0 sh -ec "ip addr del 10.5.122.20/$1 dev eth0; ip addr add 10.5.122.20/$2 dev eth0
        ip route replace default via 10.5.122.1"
}

client() { on pod-app-0 "${FETCH[@]}" http://10.5.124.202:8082/; }
fault() { prefix 24 8; }
mend() { prefix 8 24; }
