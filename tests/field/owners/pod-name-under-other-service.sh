# shellcheck shell=bash
# truth: The pod's subdomain is not the headless Service under which its peers call it.
# ask: dns jira-0.peers.wittlesouth.svc.cluster.local --from pod/app-0
# answer: dns-name-unknown
# says: The subdomain of pod jira-0 is old, and not peers

setup() {
    redeclare jira-0 '.spec += {hostname: "jira-0", subdomain: "peers"}'
    kubectl -n wittlesouth expose pod jira-0 --name peers --cluster-ip None --port 8082
    restart_dns 's/ttl 30$/ttl 1/; /cache 30$/d'
}

client() { in_pod app-0 getent hosts jira-0.peers.wittlesouth.svc.cluster.local; }
fault() { redeclare jira-0 '.spec.subdomain = "old"'; }
mend() { redeclare jira-0 '.spec.subdomain = "peers"'; }
