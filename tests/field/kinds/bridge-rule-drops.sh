# shellcheck shell=bash
# truth: An ebtables rule on nuc3 drops the server's frames.
# ask: svc jira
# answer: firewall on nuc3
# says: 8082

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on nuc3 ebtables-nft -A INPUT -p IPv4 --ip-proto tcp --ip-sport 8082 -j DROP; }
mend() { on nuc3 ebtables-nft -F INPUT; }
