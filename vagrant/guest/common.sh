# shellcheck shell=bash disable=SC2034
# The lab's layout, and what its scripts share.

KUBERNETES=1.34.3
ETCD=3.6.5
LAN=192.168.56
# kube-proxy calls the API server here. Case B replaces the address.
API_ADDRESS=$LAN.88
NEW_API_ADDRESS=$LAN.89
SERVICE_RANGE=100.64.0.0/16
DNS_ADDRESS=100.64.0.10
# The CNI hands out addresses outside this range, which does no harm until case A.
CLUSTER_RANGE=10.5.0.0/16
# Only the host and the other VMs are on the private network.
JOIN_TOKEN=vagran.nettracelab00000
STATE=/etc/nettrace-lab
export KUBECONFIG=/etc/kubernetes/admin.conf

node_address() { echo "$LAN.$((10 + $1))"; }
pod_prefix() { echo "192.168.$((121 + $1))"; }
private_device() { ip -oneline address show to "$(node_address "$NUMBER")" | cut -d ' ' -f 2; }

# wait_until WHAT COMMAND...
wait_until() {
    local what=$1 deadline=$((SECONDS + 1200))
    shift
    until "$@" >/dev/null 2>&1; do
        if ((SECONDS > deadline)); then
            echo "gave up waiting until $what" >&2
            "$@"
            return
        fi
        sleep 3
    done
}

api_is_ready() { curl --fail --silent --insecure --max-time 10 "https://$(node_address 1):6443/readyz"; }

# define_service NAME COMMAND...
define_service() {
    local name=$1
    shift
    cat >"/etc/systemd/system/$name.service" <<UNIT
[Unit]
Wants=lab-network.service
After=lab-network.service

[Service]
EnvironmentFile=$STATE/api
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=/usr/local/bin/$*
Restart=always
RestartSec=5
TimeoutStopSec=10

[Install]
WantedBy=multi-user.target
UNIT
    systemctl enable --quiet "$name"
}
