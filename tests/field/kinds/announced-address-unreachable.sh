# shellcheck shell=bash
# truth: flannel announces nuc3's private address, and only its ExternalIP can be reached.
# ask: svc jira
# answer: wrong-node-address on nuc3
# says: 10.10.0.113

setup() {
    on nuc3 ip addr add 10.10.0.113/24 dev eth0
    kubectl patch node nuc3 --subresource status --type json \
        -p '[{"op": "add", "path": "/status/addresses/-", "value": {"type": "ExternalIP", "address": "10.10.0.113"}}]'
    announce 10.10.0.13
}

client() { on nuc1 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { lan_rule 'ip saddr { 10.10.0.11, 10.10.0.12 } ip daddr 10.10.0.13 drop'; }
mend() { lan_rule; }
