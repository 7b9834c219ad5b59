# shellcheck shell=bash
# truth: A rule on nuc1 sends calls for an outside host to a machine that is gone.
# ask: addr shop.example:80 --from pod/wittlesouth/app-0
# answer: misrouted on nuc1
# says: 10.10.0.78

client() { in_pod app-0 "${FETCH[@]}" http://shop.example/; }
fault() { on nuc1 iptables -t nat -I PREROUTING -i cni0 -p tcp --dport 80 -j DNAT --to-destination 10.10.0.78; }
mend() { on nuc1 iptables -t nat -D PREROUTING 1; }
