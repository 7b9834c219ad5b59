# shellcheck shell=bash
# report: https://github.com/kubernetes/kubernetes/issues/95565
# truth: A host-network UDP server bound to every address answers a pod on its own node from the bridge's address, so the reply is not translated back and the client discards it; binding the server to the node's address mends it.
# ask: svc echo -n wittlesouth --from pod/app-0 --udp
# answer: wrong-reply-source on nuc1
# says: answers from 10.5.122.1

listen_on() {
    [[ ! -e $DIR/own-echo.pid ]] || stop echo
    sleep 0.2
    start echo nuc1 "$LAB" serve echo-0 --echo "$1:7007"
    for _ in {1..50}; do grep -qs listening "$DIR/own-echo.log" && return; sleep 0.1; done
    return 1
}

setup() {
    kubectl -n wittlesouth apply -f - <<EOF
apiVersion: v1
kind: Pod
metadata: {name: echo-0, labels: {app: echo}}
spec:
  nodeName: nuc1
  hostNetwork: true
  terminationGracePeriodSeconds: 0
  containers: [{name: main, image: none, ports: [{containerPort: 7007, protocol: UDP}]}]
---
apiVersion: v1
kind: Service
metadata: {name: echo}
spec: {clusterIP: 100.64.0.77, selector: {app: echo}, ports: [{port: 7, targetPort: 7007, protocol: UDP}]}
EOF
    kubectl -n wittlesouth patch pod echo-0 --subresource status --type merge -p '{"status": {"phase": "Running",
        "hostIP": "10.10.0.11", "podIP": "10.10.0.11", "podIPs": [{"ip": "10.10.0.11"}], "conditions": [{"type": "Ready", "status": "True"}]}}'
    mend
}

client() {
    on pod-app-0 python3 -c '
import socket
s = socket.socket(type=socket.SOCK_DGRAM)
s.settimeout(1); s.connect(("100.64.0.77", 7)); s.send(b"1"); s.recv(9)'
}

fault() { listen_on 0.0.0.0; }
mend() { listen_on 10.10.0.11; }
