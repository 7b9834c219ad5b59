# shellcheck shell=bash
# truth: nuc1's default route leads to an address that nothing has.
# ask: addr shop.example:80 --from pod/wittlesouth/app-0
# answer: misrouted on nuc1
# says: 10.10.0.99

client() { in_pod app-0 "${FETCH[@]}" http://shop.example/; }
fault() { on nuc1 ip route replace default via 10.10.0.99; }
mend() { on nuc1 ip route replace default via 10.10.0.1; }
