# shellcheck shell=bash
# truth: All three nodes have a routing rule that discards what they forward to the Service's pod. The client meets it on the first.
# ask: svc jira --from pod/app-0
# answer: no-route on nuc1 and nuc2 and nuc3
# says: routing rule 100

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { for node in nuc1 nuc2 nuc3; do on "$node" ip rule add priority 100 to 10.5.124.202 blackhole; done; }
mend() { for node in nuc1 nuc2 nuc3; do on "$node" ip rule del priority 100; done; }
