# shellcheck shell=bash
# truth: nuc1 gives its pods' egress an address that it no longer has.
# ask: addr shop.example:80 --from pod/wittlesouth/app-0
# answer: misrouted on nuc1
# says: 10.10.0.77

client() { in_pod app-0 "${FETCH[@]}" http://shop.example/; }
fault() { on nuc1 iptables -t nat -I POSTROUTING -s 10.5.122.0/24 -o eth0 -p tcp -j SNAT --to-source 10.10.0.77; }
mend() { on nuc1 iptables -t nat -D POSTROUTING 1; }
