# shellcheck shell=bash
# truth: The LAN damages 8% of the overlay's packets for nuc3.
# ask: pod jira-0:8082 --from pod/app-0 --count 200
# answer: located packet-loss
# says: arrive damaged
# says: InCsumErrors by

# A veth lets its peer trust a checksum that was never computed.
setup() {
    serve_logs nuc3
    on nuc1 ethtool -K eth0 tx off
}

client() { on pod-app-0 ping -q -c 200 -i 0.002 -W 0.2 10.5.124.202 | grep -q ' 0% packet loss'; }
fault() { lan_rule 'ip daddr 10.10.0.13 udp dport 8472 numgen random mod 100 < 8 @th,512,16 set 0x5a5b'; }
mend() { lan_rule; }
