# shellcheck shell=bash
# truth: A VPN's routing rule on nuc1 sends everything unmarked to its own table, the other nodes too.
# ask: svc jira
# answer: misrouted on nuc1, misrouted on nuc1
# says: routing rule 500

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on nuc1 ip tuntap add tun0 mode tun
    on nuc1 ip link set tun0 up
    on nuc1 ip route add default dev tun0 table 51820
    on nuc1 ip rule add priority 500 not fwmark 51820 lookup 51820
}
mend() { on nuc1 ip rule del priority 500; }
