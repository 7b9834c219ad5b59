# shellcheck shell=bash
# truth: nuc1 routes its own pod app-0 to nuc3. Replies go back to where they came from, and conntrack there calls them invalid.
# ask: svc svc/jira --from pod/app-0
# answer: misrouted on nuc1
# never says: conntrack does not match

client() { in_pod app-0 "${FETCH[@]}" http://jira:8082/; }
fault() { on nuc1 ip route add "$(address_of app-0)" via 10.10.0.13; }
mend() { on nuc1 ip route del "$(address_of app-0)"; }
