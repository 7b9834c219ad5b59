# shellcheck shell=bash
# truth: A Service's endpoint is an address that every node has, so it works only on the server's own node.
# ask: svc control
# answer: wrong-node-address
# says: 10.0.2.15
# says: 10.10.0.11:6443

# advertise ADDRESS
advertise() {
    kubectl -n wittlesouth apply -f - <<EOF
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: control, labels: {kubernetes.io/service-name: control}}
addressType: IPv4
ports: [{name: https, port: 6443}]
endpoints: [{addresses: [$1]}]
EOF
}

setup() {
    for node in nuc1 nuc2 nuc3; do
        on "$node" sh -ec 'ip link add nat0 up type veth peer name nat1; ip link set nat1 up; ip addr add 10.0.2.15/24 dev nat0'
    done
    start control nuc1 "$LAB" serve control --tcp 0.0.0.0:6443
    kubectl -n wittlesouth apply -f - <<EOF
apiVersion: v1
kind: Service
metadata: {name: control}
spec: {clusterIP: 100.64.148.70, ports: [{name: https, port: 443, targetPort: 6443}]}
EOF
    advertise 10.10.0.11
}

client() { on nuc2 "${FETCH[@]}" http://100.64.148.70:443/ && on nuc3 "${FETCH[@]}" http://100.64.148.70:443/; }
fault() {
    advertise 10.0.2.15
    for node in nuc1 nuc2 nuc3; do
        until on "$node" iptables-save | grep -q 10.0.2.15:6443; do sleep 0.1; done
    done
}
mend() { advertise 10.10.0.11; }
