# shellcheck shell=bash
# truth: A routed pod has a permanent entry for its gateway, with a MAC that its port does not have.
# ask: svc jira --from pod/app-0
# answer: stale-neighbour on nuc1
# says: 02:00:00:00:00:07
# world: routed

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { on pod-app-0 ip neigh replace 169.254.1.1 dev eth0 lladdr 02:00:00:00:00:07; }
mend() { on pod-app-0 ip neigh replace 169.254.1.1 dev eth0 lladdr ee:ee:ee:ee:ee:ee; }
