# shellcheck shell=bash
# truth: A rewrite in the Corefile leads a Service's name to another Service.
# ask: http://jira.wittlesouth.svc.cluster.local:8082 --from pod/app-0
# answer: dns-server on nuc2 and nuc3
# says: The plugin rewrite

client() { in_pod app-0 "${FETCH[@]}" http://jira.wittlesouth.svc.cluster.local:8082/; }
fault() {
    restart_dns 's|^    errors|&\n    rewrite name jira.wittlesouth.svc.cluster.local db.prod.svc.cluster.local|'
}
mend() { restart_dns '/rewrite/d'; }
