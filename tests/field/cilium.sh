# shellcheck shell=bash
# Cilium's real agent and CNI plugin, from the directory that LAB_CILIUM names. They change settings of the whole machine.

# as_cilium NODE COMMAND...: on that node, with its own BPF file system and Cilium's own directory.
as_cilium() {
    local node=$1
    shift
    on "$node" sh "$DIR/as-node" env "PATH=$LAB_CILIUM:$PATH" "$@"
}

in_place_of_kube_proxy() {
    local node
    kill -KILL "${PID_kube_proxy_0:?}" "${PID_kube_proxy_1:?}" "${PID_kube_proxy_2:?}"
    kubectl -n kube-system delete pod -l k8s-app=kube-proxy
    for node in nuc1 nuc2 nuc3; do on "$node" nft flush ruleset; done
    use_cilium --kube-proxy-replacement=true --enable-bpf-masquerade
}

beside_kube_proxy() { use_cilium --kube-proxy-replacement=false; }

# use_cilium FLAG...: takes over from the lab's own wiring, and keeps one pod on each node.
use_cilium() {
    local node own pod
    echo "$@" >"$DIR/own-cilium.flags"
    kubectl create --validate=false -f "$LAB_CILIUM/crds"
    kubectl -n kube-system create configmap cilium-config
    kubectl -n kube-system delete pod coredns-1
    kubectl -n prod delete pod,service --all
    kubectl -n wittlesouth delete pod app-1 shell-0 shell-1 shell-2
    for pod in coredns-1 db-0 app-1 shell-0 shell-1 shell-2; do on "pod-$pod" ip link del eth0; done
    mkdir -p /run/cilium
    mv "$DIR/as-node" "$DIR/as-plain-node"
    cat >"$DIR/as-node" <<EOF
exec sh $DIR/as-plain-node sh -ec 'own=$DIR/cilium-\$(ip netns identify)
    [ ! -d \$own ] || { mount --bind \$own/bpffs /sys/fs/bpf; mount --bind \$own/run /run/cilium; }; exec "\$@"' sh "\$@"
EOF
    for node in nuc1 nuc2 nuc3; do
        own=$DIR/cilium-$PREFIX-$node
        mkdir -p "$own"/{bpffs,run,lib}
        mount -t bpf bpf "$own/bpffs"
        cp -r "$LAB_CILIUM/bpf" "$own/lib/bpf"
        on "$node" sh -c 'ip link del cni0; ip link del flannel.1; nft delete table ip cni || true'
        start_cilium "$node"
    done
    for node in nuc1 nuc2 nuc3; do await_cilium "$node"; done
    plug app-0 nuc1
    plug coredns-0 nuc2 kube-system
    plug jira-0 nuc3
}

tear_down() {
    stop_all
    umount --lazy "$DIR"/cilium-*/bpffs
}

start_cilium() {
    local node=$1 flags
    read -ra flags <"$DIR/own-cilium.flags"
    kubectl -n kube-system delete pod "cilium-$node" --ignore-not-found --force
    system_pod "cilium-$node" "$node" '{"k8s-app": "cilium"}' cilium-config
    start "cilium-$node" "$node" sh "$DIR/as-node" env "PATH=$LAB_CILIUM:$PATH" "K8S_NODE_NAME=$node" cilium-agent \
        --k8s-kubeconfig-path "$KUBECONFIG" --lib-dir "$DIR/cilium-$PREFIX-$node/lib" --cgroup-root /sys/fs/cgroup \
        --ipam kubernetes --identity-allocation-mode crd --enable-ipv6=false --devices eth0 --bpf-lb-sock-hostns-only \
        --enable-health-checking=false --enable-endpoint-health-checking=false --enable-hubble=false --external-envoy-proxy \
        --bpf-map-dynamic-size-ratio 0 --bpf-ct-global-tcp-max 4096 --bpf-ct-global-any-max 4096 --bpf-nat-global-max 4096 \
        --bpf-neigh-global-max 4096 --bpf-sock-rev-map-max 4096 "${flags[@]}"
}

stop_cilium() {
    stop "cilium-$1"
    report "cilium-$1" unready kube-system
}

# Does the DaemonSet's job, for the one node on which scripts stop the agent.
restart_deleted_agents() {
    [[ ! -e $DIR/own-cilium-nuc1.pid && -z $(kubectl -n kube-system get pod cilium-nuc1 --ignore-not-found -o name) ]] || return 0
    start_cilium nuc1
    await_cilium nuc1
}

mend_cilium() {
    [[ -e $DIR/own-cilium-nuc1.pid ]] || { start_cilium nuc1 && await_cilium nuc1; }
}

# call_jira HOST [FLAG...]
call_jira() { in_pod app-0 curl --silent --show-error --fail --output /dev/null --max-time 5 "${@:2}" "http://$1:8082/"; }

# add_policy KIND SPEC
add_policy() {
    local version=cilium.io/v2
    [[ $1 != NetworkPolicy ]] || version=networking.k8s.io/v1
    kubectl -n wittlesouth create --validate=false -f - <<<"{\"apiVersion\": \"$version\", \"kind\": \"$1\", \"metadata\": {\"name\": \"guard\"}, \"spec\": $2}"
}

admit_only_shells() {
    add_policy NetworkPolicy '{"podSelector": {"matchLabels": {"app": "jira"}}, "ingress": [{"from": [{"podSelector": {"matchLabels": {"app": "shell"}}}]}]}'
}

# look_up_through_proxy PATTERN: the client may call jira, and look up the names that match.
look_up_through_proxy() {
    add_policy CiliumNetworkPolicy '{"endpointSelector": {"matchLabels": {"app": "app"}}, "egress": [
        {"toEndpoints": [{"matchLabels": {"app": "jira"}}]},
        {"toEndpoints": [{"matchLabels": {"k8s:io.kubernetes.pod.namespace": "kube-system"}}],
            "toPorts": [{"ports": [{"port": "53", "protocol": "ANY"}], "rules": {"dns": [{"matchPattern": "'"$1"'"}]}}]}]}'
}

remove_policies() { kubectl -n wittlesouth delete networkpolicies,ciliumnetworkpolicies --all; }

await_cilium() {
    until on "$1" curl --silent --fail --output /dev/null http://127.0.0.1:9879/healthz; do
        kill -0 "$(cat "$DIR/own-cilium-$1.pid")" || { tail "$DIR/own-cilium-$1.log" >&2 && return 1; }
        sleep 2
    done
}

# plug POD NODE [NAMESPACE]: as a runtime and a kubelet would. Cilium chooses the address.
plug() {
    local namespace=${3:-wittlesouth} address
    on "pod-$1" ip link del eth0
    address=$(as_cilium "$2" env CNI_COMMAND=ADD "CNI_CONTAINERID=$1" "CNI_NETNS=/run/netns/$PREFIX-pod-$1" CNI_IFNAME=eth0 \
        "CNI_PATH=$LAB_CILIUM" "CNI_ARGS=K8S_POD_NAMESPACE=$namespace;K8S_POD_NAME=$1" cilium-cni \
        <<<'{"cniVersion": "1.0.0", "name": "cilium", "type": "cilium-cni"}' | jq -r '.ips[0].address // error(.msg) | split("/")[0]')
    kubectl -n "$namespace" patch pod "$1" --subresource status --type json \
        -p "[{\"op\": \"add\", \"path\": \"/status/podIP\", \"value\": \"$address\"}, {\"op\": \"add\", \"path\": \"/status/podIPs\", \"value\": [{\"ip\": \"$address\"}]}]"
}
