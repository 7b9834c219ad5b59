# shellcheck shell=bash
# truth: A hosts block in the Corefile gives a Service's name an address that nothing has.
# ask: http://jira.wittlesouth.svc.cluster.local:8082 --from pod/app-0
# answer: dns-server on nuc2 and nuc3
# says: answers 10.5.124.99
# says: where that Service has 100.64.148.66
# says: The plugin hosts
# never says: No probe got through

client() { in_pod app-0 "${FETCH[@]}" http://jira.wittlesouth.svc.cluster.local:8082/; }
fault() {
    restart_dns 's|^    errors|&\n    hosts {\n 10.5.124.99 jira.wittlesouth.svc.cluster.local\n fallthrough\n }|'
}
mend() { restart_dns '/hosts/,/}/d'; }
