# shellcheck shell=sh
# Fills the current folder with root.img: Debian with cloud-init and an SSH server, and no user.
set -eu

# shellcheck disable=SC2016 # mmdebstrap expands the hooks
mmdebstrap --variant=apt \
  --include=linux-image-6.12-cloud-amd64,systemd-sysv,systemd-resolved,udev,dbus,iproute2,e2fsprogs \
  --include=cloud-init,cloud-guest-utils,netplan.io,openssh-server,sudo,ca-certificates,curl,locales \
  --customize-hook='rm "$1"/etc/ssh/ssh_host_*; : >"$1/etc/machine-id"; echo debian >"$1/etc/hostname"' \
  --customize-hook='ln -sf ../run/systemd/resolve/stub-resolv.conf "$1/etc/resolv.conf"' \
  --customize-hook='chroot "$1" systemctl enable systemd-networkd' \
  bookworm - >root.tar

mkdir root
cat >grub.cfg <<EOF
linux /vmlinuz root=LABEL=root console=ttyS0 quiet
initrd /initrd.img
boot
EOF
echo 'LABEL=root / ext4 defaults 0 1' >fstab
# fakeroot carries the files' owners from tar to mke2fs.
fakeroot sh -ec 'tar -xf root.tar -C root
  install -D -m 644 grub.cfg root/boot/grub/grub.cfg
  install -m 644 fstab root/etc/fstab
  mke2fs -q -t ext4 -L root -d root root.img 2G'
rm -rf root root.tar grub.cfg fstab
