# shellcheck shell=sh
# The small guest: a shell on the console, and power-off when the power button is pressed.
mkdir -p /etc/acpi/PWRF
printf '#!/bin/sh\necho power button pressed\npoweroff -f\n' >/etc/acpi/PWRF/00000080
chmod +x /etc/acpi/PWRF/00000080
acpid -l /dev/null -p /tmp/acpid.pid
export PS1='guest# '
while true; do setsid cttyhack sh; done
