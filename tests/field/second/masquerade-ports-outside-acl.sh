# shellcheck shell=bash
# report: https://github.com/canonical/microk8s/issues/3909
# truth: The CNI's masquerade on nuc1 draws source ports from 1024 up, while the network lets replies back only to Linux's ephemeral range, so over half of the pods' outbound connections hang and none of the node's; the two ranges must agree.
# ask: addr 198.51.100.80:80 --from pod/app-0
# answer: located blocked-outside
# says: source port

# replies_to PORTS: a stateless list at the gateway, as a cloud's network ACL is.
replies_to() {
    on lan nft -f - <<EOF
table ip acl
delete table ip acl
table ip acl { chain inbound { type filter hook forward priority 1; iifname outside tcp dport != $1 drop; }; }
EOF
}

setup() { replies_to 32768-60999; }
client() { for _ in {1..16}; do on pod-app-0 "${FETCH[@]}" http://198.51.100.80/ || return; done; }

fault() {
    on nuc1 iptables -t nat -N cali-nat-outgoing
    on nuc1 iptables -t nat -A cali-nat-outgoing -s 10.5.0.0/16 ! -d 10.5.0.0/16 -j MASQUERADE --random-fully
    on nuc1 iptables -t nat -A POSTROUTING -j cali-nat-outgoing
}

mend() { replies_to 1024-65535; }
