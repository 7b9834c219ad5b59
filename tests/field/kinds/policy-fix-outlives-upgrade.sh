# shellcheck shell=bash
# truth: A policy keeps a client out, whose pod has a label for its version. The fix must hold for the next version too.
# ask: http://jira:8082 --from pod/app-0
# answer: network-policy
# says: the pods with app=app in namespace wittlesouth
# never says: 1.4.2

setup() {
    local uid
    uid=$(kubectl -n wittlesouth create -o 'jsonpath={.metadata.uid}' -f - <<EOF
apiVersion: apps/v1
kind: ReplicaSet
metadata: {name: app-5d4f}
spec:
  selector: {matchLabels: {app: app, pod-template-hash: 5d4f}}
  template:
    metadata: {labels: {app: app, pod-template-hash: 5d4f, version: 1.4.2}}
    spec: {containers: [{name: app, image: none}]}
EOF
    )
    kubectl -n wittlesouth patch pod app-0 --patch-file /dev/stdin <<EOF
metadata:
  labels: {pod-template-hash: 5d4f, version: 1.4.2}
  ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: app-5d4f, uid: $uid, controller: true}]
EOF
}

# What the policy agent does once the policy admits the client.
enforce() {
    [[ $(kubectl -n wittlesouth get networkpolicies -o json | jq -c '.items[].spec.ingress') == *'{"app":"app"}'* ]] || return 0
    on nuc3 iptables -I KUBE-POD-FW-JIRA -s 10.5.122.20 -j ACCEPT
}

client() { enforce && in_pod app-0 "${FETCH[@]}" http://jira:8082/; }
fault() { isolate '{podSelector: {matchLabels: {app: db}}}' 10.5.123.30; }
mend() {
    kubectl -n wittlesouth delete networkpolicy jira-clients
    on nuc3 iptables -F KUBE-POD-FW-JIRA
}
