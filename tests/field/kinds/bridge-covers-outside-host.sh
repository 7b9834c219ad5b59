# shellcheck shell=bash
# truth: A leftover bridge on nuc1 has the outside host's subnet.
# ask: addr shop.example:80 --from pod/wittlesouth/app-0
# answer: cidr-overlap on nuc1
# says: br-old

client() { in_pod app-0 "${FETCH[@]}" http://shop.example/; }
fault() {
    on nuc1 ip link add br-old type bridge
    on nuc1 ip address add "$(on nuc1 dig +short @198.51.100.53 shop.example | cut -d. -f1-3).254/24" dev br-old
    on nuc1 ip link set br-old up
}
mend() { on nuc1 ip link del br-old; }
