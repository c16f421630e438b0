"""A node's first process. It walls the node off from the host, then runs its daemons.

It starts in the node's network namespace, enters the node's cgroups, and runs itself again as
PID 1 of new namespaces. Killing that one process ends everything on the node.
"""

import ctypes
import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from paceline_lab.cluster import cgroups
from paceline_lab.host import run, wait_until
from paceline_lab.ledger import log_tail

PLAN_FILE = "boot.json"
CONTAINERD_SOCKET = Path("/run/containerd/containerd.sock")
PRIVATE_FOLDERS = Path("/run"), Path("/var/lib"), Path("/var/log")
"""Each node has its own, which hide the host's."""

_CLONE_NEWCGROUP = 0x02000000
# The kubelet insists on these host-wide settings. It is shown plain files that hold them.
_SHOWN_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
}


@dataclass(frozen=True, kw_only=True)
class BootPlan:
    name: str
    address: str
    kubeconfig: str
    programs: str
    logs: str
    cgroups: list[str]
    images: list[str]


def enter_namespaces(plan: BootPlan) -> NoReturn:
    own_cgroups = list(map(Path, plan.cgroups))
    for cgroup in own_cgroups:
        cgroups.join(cgroup)
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWCGROUP):
        raise OSError(ctypes.get_errno(), "cannot make a cgroup namespace")
    if cgroups.is_v2():
        # Now or never: this process cannot be moved from inside the PID namespace.
        cgroups.delegate(own_cgroups[0], "init")
    namespaces = ["--pid", "--uts", "--ipc", "--mount", "--mount-proc", "--propagation=private"]
    os.execvp("unshare", ["unshare", *namespaces, "--fork", "--kill-child", *sys.orig_argv])


def wall_off(folder: Path) -> None:
    _mount_own_sys()
    run("mount", "-t", "tmpfs", "tmpfs", PRIVATE_FOLDERS[0])
    for private in PRIVATE_FOLDERS[1:]:
        (folder / private.name).mkdir()
        run("mount", "--bind", folder / private.name, private)
    for host_wide in "vm", "kernel", "fs":
        _make_read_only(Path("/proc/sys", host_wide))
    for name, value in _SHOWN_SYSCTLS.items():
        stand_in = folder / name.replace("/", ".")
        stand_in.write_text(f"{value}\n")
        run("mount", "--bind", stand_in, Path("/proc/sys", name))
    run("mount", "--make-rshared", "/")  # within the node, for volumes with propagation


def _mount_own_sys() -> None:
    """/sys shows the links and cgroups of whoever mounted it."""
    v2, hierarchies = cgroups.is_v2(), cgroups.v1_hierarchies()
    run("umount", "--recursive", "/sys")
    run("mount", "-t", "sysfs", "sysfs", "/sys")
    run("mount", "-o", "remount,bind,ro", "/sys")
    run("mount", "-t", "cgroup2" if v2 else "tmpfs", "cgroups", cgroups.ROOT)
    for hierarchy in hierarchies:
        (cgroups.ROOT / hierarchy).mkdir()
        run("mount", "-t", "cgroup", "-o", hierarchy, "cgroup", cgroups.ROOT / hierarchy)
        for controller in set(hierarchy.split(",")) - {hierarchy}:
            (cgroups.ROOT / controller).symlink_to(hierarchy)


def _make_read_only(path: Path) -> None:
    run("mount", "--bind", path, path)
    run("mount", "-o", "remount,bind,ro", path)


def run_daemons(folder: Path, plan: BootPlan) -> NoReturn:
    # The daemons find no other host program, so they cannot load a module or touch iptables.
    (folder / "bin").mkdir()
    for name in "mount", "umount":
        (folder / "bin" / name).symlink_to(str(shutil.which(name)))
    os.environ["PATH"] = f"{plan.programs}:{folder / 'bin'}"
    daemons: list[tuple[subprocess.Popen[bytes], Path]] = []

    def start(program: str, *flags: str) -> None:
        log = Path(plan.logs, f"{plan.name}-{program}.log")
        with log.open("wb") as output:
            daemons.append((subprocess.Popen([program, *flags], stdout=output, stderr=output), log))

    start("containerd", f"--config={folder}/containerd.toml")
    containerd, _ = daemons[0]
    wait_until("containerd listens", lambda: CONTAINERD_SOCKET.exists() or containerd.poll())
    if containerd.poll():
        sys.exit(log_tail(daemons[0][1]))
    for image in plan.images:
        run("ctr", "--namespace=k8s.io", "images", "import", image)
    start("kube-proxy", f"--config={folder}/kube-proxy.json")
    start(
        "kubelet",
        f"--config={folder}/kubelet.json",
        f"--kubeconfig={plan.kubeconfig}",
        f"--node-ip={plan.address}",
    )

    logs = {daemon.pid: log for daemon, log in daemons}
    while (ended := os.wait()[0]) not in logs:
        pass  # an orphan, now reaped
    sys.exit(f"{log_tail(logs[ended])}\n{logs[ended].stem} has exited")


def main() -> None:
    folder = Path(sys.argv[1])
    plan = BootPlan(**json.loads((folder / PLAN_FILE).read_text()))
    if os.getpid() != 1:
        enter_namespaces(plan)
    os.chdir(folder)
    socket.sethostname(plan.name)
    wall_off(folder)
    run_daemons(folder, plan)


if __name__ == "__main__":
    main()
