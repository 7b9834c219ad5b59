# shellcheck shell=bash
# truth: The upstream of the cluster's DNS is dead.
# ask: check
# answer: located dns-upstream
# says: 198.51.100.53

client() { on pod-app-0 dig @100.64.0.10 +tries=1 +time=1 "n$RANDOM.example" | grep NXDOMAIN; }
fault() { on upstream iptables -I INPUT -j DROP; }
mend() { on upstream iptables -D INPUT 1; }
