#!/usr/bin/env bash
# Sets up containerd and the CNI plugins, and builds the lab's images from this VM's own programs.
set -euo pipefail
. ./common.sh

mkdir -p /etc/containerd /etc/cni/net.d
cat >/etc/containerd/config.toml <<TOML
version = 2

[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:lab"
  cni.bin_dir = "/usr/lib/cni"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options.SystemdCgroup = true
TOML
cat >/etc/cni/net.d/10-lab.conflist <<JSON
{"cniVersion": "1.0.0", "name": "lab", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true, "mtu": 1450,
   "ipam": {"type": "host-local", "dataDir": "/run/cni-addresses", "subnet": "$(pod_prefix "$NUMBER").0/24"}},
  {"type": "portmap", "capabilities": {"portMappings": true}}
]}
JSON
systemctl restart containerd

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Packs ./root as one layer, in the form of `docker save`. Each tag's command is to sleep.
import_image() {
    tar --create --file layer.tar --directory root .
    printf '{"architecture": "%s", "os": "linux", "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "2147483647"]},
        "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}' \
        "$(dpkg --print-architecture)" "$(sha256sum layer.tar | cut -d ' ' -f 1)" >config.json
    printf '[{"Config": "config.json", "RepoTags": [%s], "Layers": ["layer.tar"]}]' "$1" >manifest.json
    tar --create manifest.json config.json layer.tar | ctr --namespace k8s.io images import -
}

install -D /bin/busybox root/bin/busybox
chroot root /bin/busybox --install -s /bin
import_image '"localhost/pause:lab", "localhost/busybox:lab"'

rm -r root
install -D /usr/sbin/dnsmasq root/bin/dnsmasq
ldd /usr/sbin/dnsmasq | grep --only-matching '/[^ ]*' | xargs cp --parents --dereference --target-directory root
cp --parents /etc/passwd /etc/group root
import_image '"localhost/dnsmasq:lab"'
