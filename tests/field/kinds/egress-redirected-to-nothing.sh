# shellcheck shell=bash
# truth: A rule on nuc1 redirects outgoing HTTP to a transparent proxy that is gone.
# ask: addr shop.example:80 --from pod/wittlesouth/app-0
# answer: misrouted on nuc1
# says: 3129

client() { in_pod app-0 "${FETCH[@]}" http://shop.example/; }
fault() { on nuc1 iptables -t nat -I PREROUTING -i cni0 -p tcp --dport 80 -j REDIRECT --to-ports 3129; }
mend() { on nuc1 iptables -t nat -D PREROUTING 1; }
