# shellcheck shell=bash
# truth: A NetworkPolicy keeps the application from redis, which is one of its four dependencies.
# ask: app pod/app-0 --duration 7s
# answer: network-policy
# says: redis-clients
# pod: redis-0 nuc3 redis

setup() { dependencies; }
client() { checkout; }

fault() {
    kubectl -n wittlesouth apply -f - <<EOF
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: redis-clients}
spec:
  podSelector: {matchLabels: {app: redis}}
  ingress: [{from: [{podSelector: {matchLabels: {app: jira}}}]}]
EOF
    on nuc3 iptables-restore --noflush <<EOF
*filter
:KUBE-POD-FW-REDIS - [0:0]
-I FORWARD -d 10.5.124.40 -j KUBE-POD-FW-REDIS
-A KUBE-POD-FW-REDIS -s 10.5.124.202 -j ACCEPT
-A KUBE-POD-FW-REDIS -j DROP
COMMIT
EOF
    # In place of a policy engine: it admits the application once the policy does.
    start engine nuc3 sh -c 'until kubectl -n wittlesouth get networkpolicy redis-clients -o jsonpath={.metadata.generation} | grep -qv "^1$"
        do sleep 0.5; done; iptables -I KUBE-POD-FW-REDIS -s 10.5.122.20 -j ACCEPT'
}
mend() { on nuc3 iptables -F KUBE-POD-FW-REDIS; }
