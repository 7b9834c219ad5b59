#!/usr/bin/env bash
# Makes this VM node number $1 of $2. The first is also the control plane.
set -euo pipefail
cd "$(dirname "$0")"
. ./common.sh

mkdir -p $STATE
printf 'NUMBER=%d\nNODES=%d\n' "$1" "$2" >$STATE/node
echo "API_ADDRESS=$API_ADDRESS" >$STATE/api
export NUMBER=$1 NODES=$2

bash programs.sh

install -D --target-directory /usr/local/lib/nettrace-lab common.sh network.sh
cat >/etc/systemd/system/lab-network.service <<UNIT
[Unit]
Wants=network-online.target
After=network-online.target

[Service]
Type=oneshot
RemainAfterExit=yes
EnvironmentFile=$STATE/node
ExecStart=/bin/bash /usr/local/lib/nettrace-lab/network.sh
UNIT
systemctl start lab-network

bash containers.sh

echo "KUBELET_EXTRA_ARGS=--node-ip=$(node_address "$NUMBER")" >/etc/default/kubelet
# shellcheck disable=SC2016 # systemd fills these in.
{
    define_service kubelet kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf \
        --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf '$KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS'
    define_service kube-proxy kube-proxy --kubeconfig=/etc/kubernetes/kubelet.conf --cluster-cidr=$CLUSTER_RANGE \
        '--master=https://${API_ADDRESS}:6443'
}

if ((NUMBER == 1)); then
    bash control-plane.sh
elif [ ! -e /etc/kubernetes/kubelet.conf ]; then
    cluster_is_open() {
        curl --fail --silent --insecure "https://$(node_address 1):6443/api/v1/namespaces/kube-public/configmaps/cluster-info" |
            grep jws-kubeconfig
    }
    wait_until "the control plane takes nodes" cluster_is_open
    kubeadm join "$(node_address 1):6443" --token $JOIN_TOKEN --discovery-token-unsafe-skip-ca-verification \
        --ignore-preflight-errors=all
fi
systemctl restart kube-proxy
echo "nuc$NUMBER is a node."
