# shellcheck shell=bash
# truth: A template in the Corefile answers NXDOMAIN for one Service.
# ask: dns jira.wittlesouth.svc.cluster.local --from pod/app-0
# answer: dns-server on nuc2 and nuc3
# says: The plugin template in its Corefile
# says: template ANY ANY jira.wittlesouth.svc.cluster.local { rcode NXDOMAIN }

client() { in_pod app-0 "${FETCH[@]}" http://jira.wittlesouth.svc.cluster.local:8082/; }
fault() {
    restart_dns 's|^    errors|&\n    template ANY ANY jira.wittlesouth.svc.cluster.local {\n rcode NXDOMAIN\n }|'
}
mend() { restart_dns '/template/,/}/d'; }
