# shellcheck shell=sh
# The small guest: a shell on the console, and power-off when the power button is pressed.
mkdir -p /etc/acpi/PWRF
printf '#!/bin/sh\necho power button pressed\npoweroff -f\n' >/etc/acpi/PWRF/00000080
chmod +x /etc/acpi/PWRF/00000080
acpid -l /dev/null -p /tmp/acpid.pid
if grep -qw ip=dhcp /proc/cmdline; then
    cat >/bin/configure <<'END'
#!/bin/sh
ip link set "$interface" up
[ "$1" = bound ] || exit 0
ip address add "$ip/$mask" dev "$interface"
[ -z "$router" ] || ip route add default via "$router"
END
    chmod +x /bin/configure
    udhcpc -b -s /bin/configure >/dev/null 2>&1
fi
export PS1='guest# '
while true; do setsid cttyhack sh; done
