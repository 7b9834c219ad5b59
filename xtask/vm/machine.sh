#!/usr/bin/env bash
# Builds a Debian disk in the manner of a Vagrant box into the directory $1, with the other arguments as programs.
set -euo pipefail

out=$1
shift
mkdir -p "$out"
root=$(mktemp -d "$out/root.XXXXXX")
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"

base=dbus,ifupdown,isc-dhcp-client,kmod,linux-image-cloud-amd64,openssh-server,sudo,systemd-sysv,udev
mmdebstrap --quiet --variant=apt --include="$base,$(paste -sd , vagrant/guest/packages)" \
    bookworm "$root" 'deb http://deb.debian.org/debian bookworm main'
install "$@" "$root/usr/local/bin"

rm -f "$out/key"
ssh-keygen -q -t ed25519 -N '' -C lab -f "$out/key"
chroot "$root" useradd --create-home --shell /bin/bash vagrant
install -D --mode 644 "$out/key.pub" "$root/home/vagrant/.ssh/authorized_keys"
chroot "$root" chown -R vagrant: /home/vagrant
echo 'vagrant ALL=(ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/vagrant"

echo '/dev/vda / ext4 defaults,nobarrier 0 0' >"$root/etc/fstab"
printf 'auto eth0\niface eth0 inet dhcp\n' >>"$root/etc/network/interfaces"
echo box >"$root/etc/hostname"
echo '127.0.0.1 localhost' >"$root/etc/hosts"
: >"$root/etc/resolv.conf"
: >"$root/etc/machine-id"

cp "$root"/boot/vmlinuz-* "$out/kernel"
cp "$root"/boot/initrd.img-* "$out/initrd"
mke2fs -q -F -t ext4 -d "$root" "$out/disk.raw" 8G
qemu-img convert -O qcow2 "$out/disk.raw" "$out/disk.partial"
rm "$out/disk.raw"
mv "$out/disk.partial" "$out/disk.qcow2"
