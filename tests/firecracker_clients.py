"""Drives brickvm with PyPI's Firecracker clients, unchanged. The guest is the probe.

Usage: firecracker_clients.py CLIENT KERNEL FOLDER

The clients change firewall rules and end processes by name, so this must run in namespaces of its
own, in which brickvm is /usr/local/bin/firecracker.
"""

import sys
import time
from pathlib import Path
from unittest import mock

import requests_unixsocket

client, kernel, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
disk, state, memory = (str(folder / name) for name in ("disk", "state", "memory"))
Path(disk).write_bytes(bytes(4096))


def get(socket, route):
    url = "http+unix://" + str(socket).replace("/", "%2F") + route
    return requests_unixsocket.Session().get(url).json()


def wait_for_probe(log):
    while "probe ready" not in Path(log).read_text():
        time.sleep(0.05)


def firecracker_python():
    from firecracker import MicroVM

    # The client asks the internet for the host's address, and Docker for its version.
    mock.patch("firecracker.microvm.get_public_ip", return_value="192.0.2.2").start()
    mock.patch("docker.from_env").start()
    overlay = folder / "overlay"
    overlay.write_bytes(bytes(4096))
    options = {
        "kernel_file": kernel,
        "base_rootfs": disk,
        "overlayfs": True,
        "overlayfs_file": str(overlay),
        "memory": 128,
    }

    def create(vm, **how):
        _, name, result = vm.create(**how).split()
        assert result == "created"
        return Path("/var/lib/firecracker", name)

    first = MicroVM(mmds_enabled=True, user_data="#cloud-config", **options)
    home = create(first)
    wait_for_probe(home / "firecracker.log")
    assert get(home / "firecracker.socket", "/mmds")["latest"]["user-data"] == "#cloud-config"
    first.pause()
    first.snapshot(action="create", memory_path=memory, snapshot_path=state)
    assert "deleted" in first.delete()

    second = MicroVM(**options)
    home = create(second, snapshot=True, memory_path=memory, snapshot_path=state)
    assert get(home / "firecracker.socket", "/")["state"] == "Running"
    assert get(home / "firecracker.socket", "/machine-config")["track_dirty_pages"]
    assert "deleted" in second.delete()


def pyrecracker():
    from pyrecracker.client_types import SnapshotType
    from pyrecracker.vm import VMManager

    def launch(name):
        vm = VMManager(str(folder / name), kernel, str(folder / f"{name}.log"))
        vm.host_ip, vm.guest_ip, vm.path_on_host = "172.16.0.1", "172.16.0.2", disk
        vm.track_dirty_pages, vm.host_env_cleanup_pause = True, 0
        while not Path(vm.socket_path).exists():
            time.sleep(0.05)
        return vm

    first = launch("first")
    first.vcpu_count, first.smt = 2, True
    first.configure()
    first.start()
    wait_for_probe(folder / "first.log")
    for kind in (SnapshotType.FULL, SnapshotType.DIFF):
        first.resume()
        first.pause()
        first.create_snapshot(state, memory, kind)
    first.resume()
    first.stop()

    second = launch("second")
    second.setup_host_networking()
    second.load_snapshot(state, memory, resume_vm=True)
    assert get(second.socket_path, "/")["state"] == "Running"
    assert get(second.socket_path, "/machine-config")["smt"]
    second.stop()


{"firecracker-python": firecracker_python, "pyrecracker": pyrecracker}[client]()
print("done")
