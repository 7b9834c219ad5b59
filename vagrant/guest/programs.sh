#!/usr/bin/env bash
# Installs whatever the box lacks: Debian's packages, and Kubernetes and etcd from their makers.
set -euo pipefail
. ./common.sh

mapfile -t packages <packages
if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${packages[@]}" >/dev/null
fi

architecture=$(dpkg --print-architecture)
downloads=$(mktemp -d)
trap 'rm -rf "$downloads"' EXIT
cd "$downloads"
fetch() { curl --fail --silent --show-error --location "$@"; }

programs=(kubeadm kubectl kubelet kube-proxy)
if ((NUMBER == 1)); then
    programs+=(kube-apiserver kube-controller-manager kube-scheduler)
fi
for program in "${programs[@]}"; do
    if [ ! -x "/usr/local/bin/$program" ]; then
        url=https://dl.k8s.io/release/v$KUBERNETES/bin/linux/$architecture/$program
        fetch --remote-name "$url"
        echo "$(fetch "$url.sha256")  $program" | sha256sum --check --strict
        install "$program" /usr/local/bin
    fi
done

if ((NUMBER == 1)) && [ ! -x /usr/local/bin/etcd ]; then
    release=https://github.com/etcd-io/etcd/releases/download/v$ETCD
    name=etcd-v$ETCD-linux-$architecture
    fetch --remote-name "$release/$name.tar.gz"
    fetch "$release/SHA256SUMS" | sha256sum --check --ignore-missing
    tar --extract --no-same-owner --file "$name.tar.gz" --directory /usr/local/bin --strip-components=1 "$name/etcd"
fi
