# shellcheck shell=bash
# Istio's ambient mode, with the real ztunnel that LAB_ZTUNNEL names. These functions do the jobs of istiod and istio-cni.

# through_the_mesh HOST: the page, as app-0 fetches it.
through_the_mesh() { in_pod app-0 "${FETCH[@]}" "http://$1:8082/"; }

# Puts all pods of the namespace wittlesouth into the mesh.
ambient() {
    local pod node
    for pod in $(kubectl -n wittlesouth get pods -o jsonpath='{.items[*].metadata.name}'); do
        redirect_to_ztunnel "$pod"
        kubectl -n wittlesouth annotate pod "$pod" ambient.istio.io/redirection=enabled
    done
    kubectl -n wittlesouth get pods,services -o json >"$DIR/own-objects.json"
    kubectl -n kube-system create configmap ztunnel
    for node in nuc1 nuc2 nuc3; do
        system_pod "ztunnel-$node" "$node" '{"app": "ztunnel"}' ztunnel
        start_ztunnel "$node"
    done
    serve_logs nuc1 nuc2 nuc3
}

# The proxy's own sockets have the mark 0x539. Those that it opens in a client's name need their replies marked too.
redirect_to_ztunnel() {
    local own='-m mark ! --mark 0x539/0xfff'
    on "pod-$1" iptables-restore <<EOF
*mangle
-A PREROUTING -m mark --mark 0x539/0xfff -j CONNMARK --set-xmark 0x111/0xfff
-A OUTPUT -m connmark --mark 0x111/0xfff -j CONNMARK --restore-mark
COMMIT
*nat
-A PREROUTING ! -d 127.0.0.1 -p tcp ! --dport 15008 $own -j REDIRECT --to-ports 15006
-A OUTPUT ! -o lo -p udp --dport 53 $own -j REDIRECT --to-ports 15053
-A OUTPUT ! -d 127.0.0.1 -p tcp --dport 53 $own -j REDIRECT --to-ports 15053
-A OUTPUT -p tcp -m mark --mark 0x111/0xfff -j ACCEPT
-A OUTPUT ! -d 127.0.0.1 -o lo -j ACCEPT
-A OUTPUT ! -d 127.0.0.1 -p tcp $own -j REDIRECT --to-ports 15001
COMMIT
EOF
    on "pod-$1" ip route add local default dev lo table 100
    on "pod-$1" ip rule add fwmark 0x111/0xfff priority 32764 lookup 100
}

# start_ztunnel NODE [FILTER]: in place of any before it, with that jq filter applied to what it knows of the mesh.
start_ztunnel() {
    local name=ztunnel-$1 members
    [[ ! -e $DIR/own-$name.pid ]] || stop_ztunnel "$1"
    jq '{policies: [],
        workloads: [.items[] | select(.kind == "Pod") | .metadata as $pod | {uid: $pod.uid, name: $pod.name, namespace: $pod.namespace,
            serviceAccount: $pod.labels.app, workloadIps: [.status.podIP], node: .spec.nodeName,
            protocol: (if $pod.annotations["ambient.istio.io/redirection"] then "HBONE" else "TCP" end),
            services: (if $pod.labels.app == "jira" then {"wittlesouth/jira.wittlesouth.svc.cluster.local": {"8082": 8082}} else {} end)}],
        services: [.items[] | select(.kind == "Service" and .metadata.name == "jira") | {name: "jira", namespace: "wittlesouth",
            hostname: "jira.wittlesouth.svc.cluster.local", vips: ["/" + .spec.clusterIP], ports: {"8082": 8082}, canonical: true}]}
        | '"${2:-.}" "$DIR/own-objects.json" | sed 's/"8082":/8082:/' >"$DIR/own-$name.yaml"
    members=$(jq -r --arg node "$1" '.items[] | select(.spec.nodeName == $node and .metadata.annotations["ambient.istio.io/redirection"]) |
        "\(.metadata.name):\(.metadata.labels.app)"' "$DIR/own-objects.json")
    # shellcheck disable=SC2086
    start "cni-$1" "$1" python3 "$FIELD/istio_cni.py" "$DIR/own-$name.sock" "/run/netns/$PREFIX-pod-" $members
    # shellcheck disable=SC2016
    start "$name" "$1" unshare --mount sh -ec 'mount --bind "$1" /etc/resolv.conf; shift; exec env "$@"' sh "$DIR/pod-app-0/resolv.conf" \
        FAKE_CA=true XDS_ADDRESS= "LOCAL_XDS_PATH=$DIR/own-$name.yaml" PROXY_MODE=shared "INPOD_UDS=$DIR/own-$name.sock" \
        "NODE_NAME=$1" ZTUNNEL_WORKER_THREADS=1 "$LAB_ZTUNNEL"
    for _ in {1..200}; do
        ! grep -q 'handed over' "$DIR/own-cni-$1.log" || { report "$name" running kube-system && return; }
        sleep 0.1
    done
    cat "$DIR/own-$name.log" "$DIR/own-cni-$1.log" >&2
    return 1
}

stop_ztunnel() {
    stop "ztunnel-$1"
    stop "cni-$1"
    report "ztunnel-$1" unready kube-system
}

# admit_port PORT: a NetworkPolicy lets all pods reach that port of jira-0 alone, and rules enforce it.
admit_port() {
    kubectl -n wittlesouth apply -f - <<EOF
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: jira-port}
spec:
  podSelector: {matchLabels: {app: jira}}
  ingress: [{from: [{podSelector: {}}], ports: [{port: $1}]}]
EOF
    on nuc3 iptables -N KUBE-POD-FW-JIRA
    on nuc3 iptables -I FORWARD -d 10.5.124.202 -j KUBE-POD-FW-JIRA
    export -f on enforce_port
    enforce_port
    start enforcer client bash -c 'while sleep 0.3; do enforce_port; done'
}

enforce_port() {
    kubectl -n wittlesouth get netpol jira-port -o json | jq -r --slurpfile known "$DIR/own-objects.json" '
        "*filter", ":KUBE-POD-FW-JIRA - [0:0]", "-A KUBE-POD-FW-JIRA -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT",
        (.spec.ingress[] | .ports[].port as $port | .from[].podSelector.matchLabels.app as $app |
            $known[0].items[] | select(.kind == "Pod" and ($app == null or .metadata.labels.app == $app)) |
            "-A KUBE-POD-FW-JIRA -s \(.status.podIP) -p tcp --dport \($port) -j ACCEPT"),
        "-A KUBE-POD-FW-JIRA -j DROP", "COMMIT"' | on nuc3 iptables-restore --noflush
}
