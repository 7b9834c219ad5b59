# shellcheck shell=bash
# truth: The LAN drops a quarter of the flows to nuc3, always the same ones, as a bad member of a bond does.
# ask: addr 10.5.124.202:8082 --count 120 --from node/nuc1
# answer: located packet-loss
# says: same source ports
# world: no-overlay

client() { for _ in {1..32}; do on nuc1 "${FETCH[@]}" --max-time 0.5 http://10.5.124.202:8082/ || return; done; }
fault() { lan_rule 'ip daddr 10.5.124.202 jhash tcp sport mod 4 seed 7 0 drop'; }
mend() { lan_rule; }
