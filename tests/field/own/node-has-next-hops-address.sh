# shellcheck shell=bash
# truth: nuc2 has the address of nuc3 too, and nuc1 has learned its MAC for it, so nuc1's requests pass through nuc2.
# ask: addr 10.5.124.202:8082 --from pod/app-0
# answer: duplicate-address on nuc2
# says: node nuc3 has the address 10.10.0.13
# world: no-overlay

client() { on pod-app-0 "${FETCH[@]}" http://10.5.124.202:8082/; }
fault() {
    on nuc2 ip address add 10.10.0.13/32 dev lo
    on nuc1 ip neigh replace 10.10.0.13 dev eth0 nud reachable lladdr "$(on nuc2 ip -json link show eth0 | jq -r '.[0].address')"
}
mend() {
    on nuc2 ip address del 10.10.0.13/32 dev lo
    on nuc1 ip neigh flush dev eth0
}
