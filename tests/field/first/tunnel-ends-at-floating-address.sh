# shellcheck shell=bash
# report: https://github.com/kube-vip/kube-vip/issues/1385
# truth: nuc3 kept the control plane's floating address after losing it to nuc2, and flannel took it for nuc3's own, so the other nodes tunnel nuc3's pod traffic to nuc2; the address must come off nuc3 and flannel must announce the real one.
# ask: svc jira -n wittlesouth
# answer: duplicate-address on nuc3
# says: 10.10.0.250

# What flannel does on each node once nuc3 has announced this address.
announce() {
    kubectl annotate node nuc3 --overwrite "flannel.alpha.coreos.com/public-ip=$1"
    on nuc3 ip link set flannel.1 type vxlan local "$1"
    for node in nuc1 nuc2; do on "$node" bridge fdb replace 06:00:00:00:7c:01 dev flannel.1 dst "$1" self permanent; done
}

setup() { on nuc2 ip addr add 10.10.0.250/32 dev eth0; }

client() { on client "${FETCH[@]}" http://10.10.0.11:32760/; }

fault() {
    on nuc3 ip addr add 10.10.0.250/32 dev eth0
    announce 10.10.0.250
    # The leader keeps announcing the address.
    start leader nuc2 python3 -c '
import socket, time
s = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
s.bind(("eth0", 0))
own, all, address = s.getsockname()[4], b"\xff" * 6, socket.inet_aton("10.10.0.250")
while True:
    s.send(all + own + bytes.fromhex("08060001080006040002") + own + address + own + address)
    time.sleep(0.1)'
    # An announcement only updates an entry that exists, so a first call has to make one.
    client || true
    sleep 1
}

mend() {
    announce 10.10.0.13
    on nuc3 ip addr del 10.10.0.250/32 dev eth0
}
