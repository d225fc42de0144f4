# shellcheck shell=sh
# Turns root.img, an ext4 image with the label root and a /boot/grub/grub.cfg, into disk.img. That has
# a GPT in the layout of Debian's cloud images, and GRUB for both UEFI and a BIOS.
bios_start=2048 efi_start=4096 root_start=20480

truncate -s $((root_start * 512 + $(stat -c %s root.img) + 1048576)) disk.img
sfdisk --quiet disk.img <<EOF
label: gpt
disk.img14: start=$bios_start, size=1MiB, type=21686148-6449-6E6F-744E-656564454649
disk.img15: start=$efi_start, size=8MiB, type=uefi
disk.img1: start=$root_start, size=$(($(stat -c %s root.img) / 512)), type=linux
EOF

# GRUB has all of its modules built in, and finds its menu by the label.
# shellcheck disable=SC2016 # GRUB expands it
printf 'search.fs_label root root\nset prefix=($root)/boot/grub\n' >early.cfg
modules='part_gpt ext2 search_label normal linux'
# shellcheck disable=SC2086 # one word for each module
grub-mkimage -O x86_64-efi -c early.cfg -p / -o BOOTX64.EFI $modules
# shellcheck disable=SC2086
grub-mkimage -O i386-pc -c early.cfg -p / -o core.img biosdisk $modules

mkfs.vfat -C efi.img 8192
mmd -i efi.img ::EFI ::EFI/BOOT
mcopy -i efi.img BOOTX64.EFI ::EFI/BOOT

put() { dd of=disk.img bs=1M seek="$1" oflag=seek_bytes conv=notrunc,sparse status=none; }
head -c 440 /usr/lib/grub/i386-pc/boot.img | put 0
put $((bios_start * 512)) <core.img
put $((efi_start * 512)) <efi.img
put $((root_start * 512)) <root.img
# The boot sector names the first sector of core.img, which is 0x800, and that one names the next.
printf '\000\010' | put $((0x5c))
printf '\001\010' | put $((bios_start * 512 + 0x1f4))
rm early.cfg BOOTX64.EFI core.img efi.img root.img
