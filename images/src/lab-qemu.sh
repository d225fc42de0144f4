# shellcheck shell=sh
# Builds Debian 12's QEMU as qemu-system-x86_64 in the current folder, with one bug fixed.
set -eu

packages='dpkg-dev libattr1-dev libcap-ng-dev libfdt-dev libglib2.0-dev libpixman-1-dev meson ninja-build'
# shellcheck disable=SC2086 # one word for each package
dpkg --status $packages >/dev/null 2>&1 || { echo "first install the packages $packages" >&2; exit 1; }

mkdir -p work/lists/partial work/none
cd work
# shellcheck disable=SC2016 # apt expands the fields
apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) main' 'Label: Debian' 'Codename: bookworm' |
  sort -u >sources.list
apt() {
  apt-get -oDir::Etc::SourceList="$PWD/sources.list" -oDir::Etc::SourceParts="$PWD/none" \
    -oDir::State::Lists="$PWD/lists" -oDir::Cache="$PWD" "$@"
}
apt update
apt source qemu
cd qemu-*/

# A write to CR8 raises a virtual interrupt without the big lock, which tcg_handle_interrupt asserts.
helper=target/i386/tcg/sysemu/misc_helper.c
sed -i 's/cpu_interrupt(cs, CPU_INTERRUPT_VIRQ);/qemu_mutex_lock_iothread(); & qemu_mutex_unlock_iothread();/' $helper
grep -q 'iothread(); cpu_interrupt' $helper

printf 'CONFIG_%s=y\n' Q35 VIRTIO_PCI VIRTIO_BLK VIRTIO_SERIAL VIRTIO_9P >configs/devices/x86_64-softmmu/lab.mak
./configure --target-list=x86_64-softmmu --without-default-features --without-default-devices \
  --with-devices-x86_64=lab --enable-tcg --enable-virtfs --enable-attr --enable-cap-ng --enable-fdt=system \
  --disable-debug-info --disable-install-blobs --disable-werror --firmwarepath=/usr/share/qemu:/usr/share/seabios
ninja -C build qemu-system-x86_64
mv build/qemu-system-x86_64 ../..
cd ../..
rm -rf work
