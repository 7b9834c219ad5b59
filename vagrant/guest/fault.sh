#!/usr/bin/env bash
# Leaves this node with its part of one founding case, a to e, or with `none`. Run it on every node.
set -euo pipefail
cd "$(dirname "$0")"
. ./common.sh
# shellcheck source=/dev/null
. $STATE/node

fault=${1:-}
if [[ ! $fault =~ ^([a-e]|none)$ ]]; then
    echo "the faults are a, b, c, d, e and none" >&2
    exit 2
fi

# Succeeds if the file had another text.
change() { [ "$(cat "$1")" != "$2" ] && echo "$2" >"$1"; }

# A: FORWARD accepts only the cluster's range, which the pods are not in.
for side in --source --destination; do
    iptables --delete FORWARD $side $CLUSTER_RANGE --jump ACCEPT 2>/dev/null || true
    [ "$fault" != a ] || iptables --append FORWARD $side $CLUSTER_RANGE --jump ACCEPT
done
iptables --policy FORWARD "$([ "$fault" = a ] && echo DROP || echo ACCEPT)"

# B: the API server moves, and only its own node's kube-proxy is told.
if ((NUMBER == 1)); then
    addresses=("$API_ADDRESS" "$NEW_API_ADDRESS")
    [ "$fault" != b ] || addresses=("$NEW_API_ADDRESS" "$API_ADDRESS")
    if change $STATE/api "API_ADDRESS=${addresses[0]}"; then
        ip address delete "${addresses[1]}/24" dev "$(private_device)"
        ip address add "${addresses[0]}/24" dev "$(private_device)"
        systemctl restart kube-apiserver
        wait_until "the API server is ready" api_is_ready
        systemctl restart kube-proxy
    fi
else
    ip neighbour flush to $API_ADDRESS
    if change $STATE/in-case-b "$([ "$fault" = b ] && echo yes)" 2>/dev/null && [ "$fault" != b ]; then
        systemctl restart kube-proxy
    fi
fi

# C: without --node-ip, the kubelet registers the address of the card with the default route.
nat_address=10.0.2.15
flags=--node-ip=$(node_address "$NUMBER")
ip address flush dev lo to $nat_address
if [ "$fault" = c ]; then
    flags=
    # libvirt gives each VM another NAT address, where VirtualBox gives them all this one.
    if [ -z "$(ip address show to $nat_address)" ]; then
        ip address add $nat_address/32 dev lo
        flags=--node-ip=$nat_address
    fi
fi
if change /etc/default/kubelet "KUBELET_EXTRA_ARGS=$flags"; then
    systemctl restart kubelet
fi

# D: the API's port without authentication is open on loopback only.
systemctl stop insecure-port 2>/dev/null || true
if [ "$fault" = d ] && ((NUMBER == 1)); then
    systemd-run --quiet --collect --unit insecure-port kubectl --kubeconfig "$KUBECONFIG" proxy --port 8080
fi

# E: nothing is wrong.
if ((NUMBER == 1)); then
    case $fault in
    a) echo "curl http://$(node_address 1):32760 now times out. Trace it with: nettrace svc jira" ;;
    b) echo "100.64.0.1:443 now fails on the workers. Trace it with: nettrace svc kubernetes" ;;
    c) echo "kubectl port-forward -n wittlesouth jira-0 8082 now fails. Trace it with: nettrace pod jira-0" ;;
    d) echo "Port 8080 of nuc1 now refuses the workers. Trace it with: nettrace addr $(node_address 1):8080" ;;
    e) echo "kubectl get --raw /api/v1/namespaces/kube-system/services/kube-dns/proxy/ fails. Trace it with: nettrace svc kube-dns" ;;
    none) echo "The cluster is mended." ;;
    esac
fi
