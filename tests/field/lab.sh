# shellcheck shell=bash
# What the script of a report can call. It defines `client`, `fault` and `mend`, and may define `setup`.

setup() { :; }

# on HOST COMMAND...: in the network namespace of a node, `client`, `lan`, `far`, `upstream`, `master` or `pod-NAME`.
on() {
    local host=$1
    shift
    XTABLES_LOCKFILE=/run/xtables-$PREFIX-$host.lock nsenter --net="/run/netns/$PREFIX-$host" "$@"
}

# in_pod NAME COMMAND...: with the pod's own resolv.conf and hosts file too.
in_pod() {
    local pod=$1
    shift
    nsenter --mount --net --target "$(cat "$DIR/pod-$pod/pid")" "$@"
}

# start NAME HOST COMMAND...: in the background, until `stop NAME` or the lab's end.
start() {
    local name=$1 host=$2
    shift 2
    setsid nsenter --net="/run/netns/$PREFIX-$host" "$@" >"$DIR/own-$name.log" 2>&1 &
    echo $! >"$DIR/own-$name.pid"
}

stop() {
    kill -KILL -- "-$(cat "$DIR/own-$1.pid")" 2>/dev/null || true
    rm "$DIR/own-$1.pid"
}

stop_all() {
    local file
    for file in "$DIR"/own-*.pid; do
        [[ ! -e $file ]] || stop "$(basename "$file" .pid | cut -c5-)"
    done
}

# redeclare POD FILTER [NAMESPACE]: a pod's spec cannot be patched, so its object is written anew.
redeclare() {
    local pod namespace=${3:-wittlesouth}
    pod=$(kubectl -n "$namespace" get pod "$1" -o json | jq "del(.metadata.uid, .metadata.resourceVersion) | $2")
    kubectl replace --force -f - <<<"$pod"
    kubectl -n "$namespace" patch pod "$1" --subresource status --type merge -p "$(jq '{status}' <<<"$pod")"
}

# report POD running|unready|crashed [NAMESPACE]: the status that a kubelet would write.
report() {
    local status
    status=$(kubectl -n "${3:-wittlesouth}" get pod "$1" -o json | jq --arg state "$2" '($state == "running") as $ready |
        {status: {conditions: [{type: "Ready", status: (if $ready then "True" else "False" end), reason: (if $ready then null else "ContainersNotReady" end)}],
            containerStatuses: [{name: .spec.containers[0].name, image: "none", imageID: "", ready: $ready, restartCount: 0} +
                if $state == "crashed" then {state: {waiting: {reason: "CrashLoopBackOff"}}, lastState: {terminated: {exitCode: 1, reason: "Error"}}}
                else {state: {running: {startedAt: (now | todate)}}} end]}}')
    kubectl -n "${3:-wittlesouth}" patch pod "$1" --subresource status --type merge -p "$status"
}

# warn POD REASON MESSAGE: an Event, as a kubelet or the scheduler would write it.
warn() {
    jq -n --arg pod "$1" --arg reason "$2" --arg message "$3" '{apiVersion: "v1", kind: "Event", metadata: {generateName: ($pod + ".")},
        involvedObject: {kind: "Pod", namespace: "wittlesouth", name: $pod}, type: "Warning", $reason, $message,
        lastTimestamp: (now | todate)}' | kubectl -n wittlesouth create -f -
}

# serve_logs NODE...: stands in for their kubelets. A pod's log is all that the process of its name has written.
serve_logs() {
    local node
    for node in "$@"; do
        start "kubelet-$node" "$node" python3 -c '
import http.server, pathlib, ssl, sys
lab = pathlib.Path(sys.argv[1])
class Logs(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        pod = self.path.split("/")[3]
        files = [lab / f"{prefix}{pod}.log" for prefix in ("own-", "container-", "")]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(next((file.read_bytes() for file in files if file.exists()), b""))
server = http.server.ThreadingHTTPServer(("", 10250), Logs)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(lab / "api.crt", lab / "api.key")
server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
server.serve_forever()' "$DIR"
    done
    for node in "$@"; do
        on "$node" "${FETCH[@]}" --insecure --retry 20 --retry-delay 1 --retry-connrefused https://127.0.0.1:10250/containerLogs/-/-/-
    done
}

# control_workloads: runs the real controllers of Deployments and ReplicaSets.
control_workloads() {
    start workloads master kube-controller-manager --kubeconfig "$DIR/local.kubeconfig" --leader-elect=false --secure-port=0 \
        --controllers=deployment-controller,replicaset-controller
}

# deploy_jira: a Deployment whose pods the Service selects. They never start, since no node has a kubelet.
deploy_jira() {
    control_workloads
    kubectl -n wittlesouth create deployment jira --image none
    kubectl -n wittlesouth wait deployment jira --for jsonpath=.status.replicas=1
}

# crash_jira: the server exits, and its last line has a password.
crash_jira() {
    kill "${PID_jira_0:?}"
    echo 'FATAL cannot open postgres://jira:hunter2@db.prod: dial tcp 100.64.0.254:5432: connect: connection refused' >"$DIR/own-jira-0.log"
    report jira-0 crashed
}

# system_pod NAME NODE LABELS CONFIG_MAP [ARGUMENT...]: the object of a ready host-network pod in kube-system.
system_pod() {
    jq -n --arg name "$1" --arg node "$2" --argjson labels "$3" --arg map "$4" --arg arguments "${*:5}" '{apiVersion: "v1", kind: "Pod",
        metadata: {$name, $labels}, spec: {nodeName: $node, hostNetwork: true, terminationGracePeriodSeconds: 0, volumes: [{name: "config", configMap: {name: $map}}],
            containers: [{name: "main", image: "none", args: ($arguments | split(" ")), volumeMounts: [{name: "config", mountPath: "/config"}]}]}}' |
        kubectl -n kube-system create -f -
    kubectl -n kube-system patch pod "$1" --subresource status --type merge -p '{"status": {"phase": "Running"}}'
    report "$1" running kube-system
}

# portmap ADD|DEL NODE POD ADDRESS HOST_PORT PORT
portmap() {
    on "$2" env CNI_COMMAND="$1" CNI_CONTAINERID="$3" CNI_NETNS="/run/netns/$PREFIX-pod-$3" CNI_IFNAME=eth0 \
        CNI_PATH=/usr/lib/cni /usr/lib/cni/portmap <<EOF
{"cniVersion": "1.0.0", "name": "lab", "type": "portmap",
 "runtimeConfig": {"portMappings": [{"hostPort": $5, "containerPort": $6, "protocol": "tcp"}]},
 "prevResult": {"cniVersion": "1.0.0", "interfaces": [{"name": "eth0", "sandbox": "/run/netns/$PREFIX-pod-$3"}],
                "ips": [{"address": "$4/24", "interface": 0}]}}
EOF
}

# attach POD NODE: as Multus does with the macvlan plugin.
attach() {
    on "$2" ip link add link eth0 name net1 netns "$PREFIX-pod-$1" type macvlan mode bridge
    on "pod-$1" ip addr add 10.10.0.150/24 dev net1
    on "pod-$1" ip link set net1 up
    kubectl -n wittlesouth annotate --overwrite pod "$1" k8s.v1.cni.cncf.io/networks=lan \
        'k8s.v1.cni.cncf.io/network-status=[{"name": "wittlesouth/lan", "interface": "net1", "ips": ["10.10.0.150"]}]'
}

# search DOMAINS: for the nodes and app-0. The kubelet adds the node's search domains to the cluster's.
search() {
    printf 'search wittlesouth.svc.cluster.local svc.cluster.local cluster.local %s\nnameserver 100.64.0.10\noptions ndots:5\n' \
        "$1" >"$DIR/pod-app-0/resolv.conf"
    printf '%snameserver 198.51.100.53\n' "${1:+search $1$'\n'}" >"$DIR/node/resolv.conf"
}

# Replaces jira-0 with the script's pod jira-1, at 10.5.124.40.
replace_pod() {
    kill -KILL "${PID_jira_0:?}"
    on pod-jira-0 ip link del eth0
    kubectl -n wittlesouth delete pod jira-0
    start jira pod-jira-1 "$LAB" serve jira-1 --tcp 0.0.0.0:8082
    kubectl -n wittlesouth label pod jira-1 app=jira --overwrite
}

# isolate PEER ADDRESSES: a policy lets only that peer reach jira-0, and rules for these addresses enforce it.
isolate() {
    kubectl -n wittlesouth apply -f - <<EOF
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: jira-clients}
spec:
  podSelector: {matchLabels: {app: jira}}
  ingress: [{from: [$1]}]
EOF
    on nuc3 iptables-restore --noflush <<EOF
*filter
:KUBE-POD-FW-JIRA - [0:0]
-I FORWARD -d 10.5.124.202 -j KUBE-POD-FW-JIRA
-A KUBE-POD-FW-JIRA -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
-A KUBE-POD-FW-JIRA -s $2 -j ACCEPT
-A KUBE-POD-FW-JIRA -j DROP
COMMIT
EOF
}

# restart_proxy NODE FILTER: with that jq filter applied to kube-proxy's first configuration.
restart_proxy() {
    local index=$((${1#nuc} - 1))
    local first=PID_kube_proxy_$index
    if [[ -e $DIR/own-proxy.pid ]]; then stop proxy; else kill -KILL "${!first:?}"; fi
    jq "$2" "$DIR/kube-proxy-$index.json" >"$DIR/own-proxy.json"
    start proxy "$1" kube-proxy --config "$DIR/own-proxy.json"
}

# restart_dns SED_SCRIPT [REPLICA...]: with that script applied to the Corefile. The default is both.
restart_dns() {
    local name files
    (($# > 1)) || set -- "$1" coredns-0 coredns-1
    for name in "${@:2}"; do
        files=$DIR/pod-$name
        kill -KILL "$(cat "$files/pid")" 2>/dev/null || true
        sed -i "$1" "$files/Corefile"
        start "$name" "pod-$name" unshare --mount sh -ec \
            "sleep 0.2; mount --bind $files/resolv.conf /etc/resolv.conf; exec coredns -conf $files/Corefile"
        cp "$DIR/own-$name.pid" "$files/pid"
        for _ in {1..50}; do
            on "pod-$name" dig @127.0.0.1 +tries=1 +time=1 kube-dns.kube-system.svc.cluster.local >/dev/null && break
            ! grep -q FATAL "$DIR/own-$name.log" || break
            sleep 0.2
        done
    done
}

# For `on` and `in_pod`. The lab's page takes full-size packets.
# shellcheck disable=SC2034
FETCH=(curl --silent --show-error --fail --output /dev/null --max-time 2)

# ingress PATH SERVICE: Traefik, in the script's pod traefik-0 on nuc1, serves that route at 10.10.0.240.
ingress() {
    kubectl -n wittlesouth label pod traefik-0 app.kubernetes.io/name=traefik
    kubectl -n wittlesouth apply -f - <<EOF
apiVersion: v1
kind: Service
metadata: {name: edge}
spec: {type: LoadBalancer, selector: {app: traefik}, ports: [{port: 80, targetPort: 8000}]}
EOF
    route "$1" "$2"
    kubectl -n wittlesouth patch svc edge --subresource status --type merge \
        -p '{"status": {"loadBalancer": {"ingress": [{"ip": "10.10.0.240"}]}}}'
    on nuc1 ip addr add 10.10.0.240/32 dev eth0
    start traefik pod-traefik-0 traefik --entrypoints.web.address=:8000 --global.checknewversion=false \
        --serverstransport.forwardingtimeouts.dialtimeout=1s --serverstransport.maxidleconnsperhost=-1 \
        --providers.kubernetesingress.ingressendpoint.publishedservice=wittlesouth/edge
}

# route PATH SERVICE: the Ingress sends that path to port 8082 of that Service.
route() {
    kubectl -n wittlesouth apply -f - <<EOF
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: console}
spec:
  rules: [{http: {paths: [{path: $1, pathType: Prefix, backend: {service: {name: $2, port: {number: 8082}}}}]}}]
EOF
}

# lan_rule RULE: in the LAN's switch. With no rule it removes the last one.
lan_rule() {
    on lan nft -f - <<EOF
table bridge cloud
delete table bridge cloud
table bridge cloud { chain acl { type filter hook forward priority 0; ${1:-}
}; }
EOF
}

# announce ADDRESS: what flannel does on each node once nuc3 has announced it.
announce() {
    kubectl annotate node nuc3 --overwrite "flannel.alpha.coreos.com/public-ip=$1"
    on nuc3 ip link set flannel.1 type vxlan local "$1"
    for node in nuc1 nuc2; do on "$node" bridge fdb replace 06:00:00:00:7c:01 dev flannel.1 dst "$1" self permanent; done
}

# claim NAME HOST DEVICE ADDRESS: that host keeps announcing the address by ARP, until `stop NAME`.
claim() {
    start "$1" "$2" python3 -c '
import socket, sys, time
s = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
s.bind((sys.argv[1], 0))
own, all, address = s.getsockname()[4], b"\xff" * 6, socket.inet_aton(sys.argv[2])
while True:
    s.send(all + own + bytes.fromhex("08060001080006040002") + own + address + own + address)
    time.sleep(0.02)' "$3" "$4"
}

# port_of POD NODE: the name of the node's end of that pod's veth.
port_of() {
    local index
    index=$(on "pod-$1" ip -json link show eth0 | jq '.[0].link_index')
    on "$2" ip -json link show | jq -r ".[] | select(.ifindex == $index).ifname"
}

# mac_of HOST DEVICE
mac_of() { on "$1" ip -json link show "$2" | jq -r '.[0].address'; }

# waiting_sidecar: in the pod mail-0, a proxy that connects to the server only once the client has sent something.
waiting_sidecar() {
    cat >"$DIR/own-sidecar.cfg" <<EOF
global
    uid 1337
    gid 1337
listen inbound
    bind :15006
    timeout connect 2s
    timeout client 20s
    timeout server 20s
    tcp-request inspect-delay 15s
    tcp-request content accept if { req.len gt 0 }
    server original 0.0.0.0
EOF
    start sidecar pod-mail-0 haproxy -db -f "$DIR/own-sidecar.cfg"
    sleep 1
    on pod-mail-0 iptables -t nat -A PREROUTING -p tcp -j REDIRECT --to-ports 15006
}

# greeter: in the pod mail-0, a server that speaks first.
greeter() {
    start greeter pod-mail-0 python3 -c '
import socket
server = socket.create_server(("", 25))
while True:
    with server.accept()[0] as client:
        try:
            client.sendall(b"220 ready\r\n")
        except OSError:
            pass'
}

# A program with the servers and clients of the scripts about real connections.
WORKLOAD=(python3 "$FIELD/workload.py")

# serve NAME HOST PORT [MANNER [FILE_LIMIT]]: returns once it listens.
serve() {
    start "$1" "$2" "${WORKLOAD[@]}" serve "${@:3}"
    until on "$2" ss -Htln "sport = $3" | grep -q .; do sleep 0.05; done
}

expose_redis() {
    kubectl -n wittlesouth create service clusterip redis --tcp 6379 --clusterip 100.64.0.79
}

# dependencies: what `checkout` calls besides jira and db.prod. It needs the pod redis-0 on nuc3.
dependencies() {
    serve redis pod-redis-0 6379
    serve shop far 7000
    expose_redis
}

checkout() { in_pod app-0 "${WORKLOAD[@]}" checkout "$@"; }

# forget_idle_flows: the LAN's gateway forgets a connection after a second of silence, and drops what follows.
forget_idle_flows() {
    on lan nft 'table ip idle { chain forward { type filter hook forward priority 1; ct state invalid drop; }; }'
    on lan sysctl -q net.netfilter.nf_conntrack_tcp_loose=0 net.netfilter.nf_conntrack_tcp_timeout_established=1
}

keep_idle_flows() { on lan nft delete table ip idle; }

# address_of POD
address_of() { on "pod-$1" ip -4 -json address show eth0 | jq -r '.[0].addr_info[0].local'; }
