# shellcheck shell=bash
# truth: The kubernetes plugin is limited to other namespaces.
# ask: dns jira.wittlesouth.svc.cluster.local --from pod/app-0
# answer: dns-server on nuc2 and nuc3
# says: namespaces default kube-system

client() { in_pod app-0 "${FETCH[@]}" http://jira.wittlesouth.svc.cluster.local:8082/; }
fault() { restart_dns 's|pods insecure|&\n        namespaces default kube-system|'; }
mend() { restart_dns '/namespaces/d'; }
