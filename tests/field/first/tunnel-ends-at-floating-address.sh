# shellcheck shell=bash
# report: https://github.com/kube-vip/kube-vip/issues/1385
# truth: nuc3 kept the control plane's floating address after losing it to nuc2, and flannel took it for nuc3's own, so the other nodes tunnel nuc3's pod traffic to nuc2; the address must come off nuc3 and flannel must announce the real one.
# ask: svc jira -n wittlesouth
# answer: duplicate-address on nuc3
# says: 10.10.0.250

setup() { on nuc2 ip addr add 10.10.0.250/32 dev eth0; }

client() { on client "${FETCH[@]}" http://10.10.0.11:32760/; }

fault() {
    on nuc3 ip addr add 10.10.0.250/32 dev eth0
    announce 10.10.0.250
    # The leader keeps announcing the address.
    claim leader nuc2 eth0 10.10.0.250
    # An announcement only updates an entry that exists, so a first call has to make one.
    client || true
    sleep 1
}

mend() {
    announce 10.10.0.13
    on nuc3 ip addr del 10.10.0.250/32 dev eth0
}
