# shellcheck shell=bash
# truth: A VPN client on nuc1 has added two routes that cover everything, and its tunnel is dead.
# ask: addr shop.example:80 --from pod/wittlesouth/app-0
# answer: link-down on nuc1
# says: takes the route `128.0.0.0/1 dev tun0`

client() { in_pod app-0 "${FETCH[@]}" http://shop.example/; }
fault() {
    on nuc1 ip tuntap add tun0 mode tun
    on nuc1 ip address add 172.27.0.2/24 dev tun0
    on nuc1 ip link set tun0 up
    on nuc1 ip route add 0.0.0.0/1 dev tun0
    on nuc1 ip route add 128.0.0.0/1 dev tun0
}
mend() { on nuc1 ip link del tun0; }
