# shellcheck shell=bash
# truth: A rule drops the large packets that a node gets from its own pods.
# ask: svc jira --from node/nuc3
# answer: firewall on nuc3
# says: drops full-size packets

client() { on nuc3 "${FETCH[@]}" http://10.5.124.202:8082/; }
fault() { on nuc3 iptables-nft -I INPUT -s 10.5.124.0/24 -m length --length 1000: -j DROP; }
mend() { on nuc3 iptables-nft -D INPUT 1; }
