"""Each node's cgroups. They lie below the caller's, so the caller's limits hold for the lab."""

import os
import shutil
import sys
from pathlib import Path

from paceline_lab.host import LabError

ROOT = Path("/sys/fs/cgroup")

_NEEDED_V1 = {"cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids"}
_OWN_LEAF = "paceline-lab"
_SCOPED_ENV = "PACELINE_LAB_SCOPED"


def is_v2() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def v1_hierarchies() -> list[str]:
    """Each as it is mounted, as `memory` or `cpu,cpuacct`."""
    return [name for name in _memberships() if _NEEDED_V1 & set(name.split(","))]


def ensure_own_cgroup() -> None:
    """On v2, make room for the nodes below this process. It may restart the program to do so."""
    if not is_v2():
        return
    own = _own("")
    if own.joinpath("cgroup.procs").read_text().split() == [str(os.getpid())]:
        delegate(own, _OWN_LEAF)
    elif shutil.which("systemd-run") and _SCOPED_ENV not in os.environ:
        scope = ["systemd-run", "--scope", "--quiet", "--collect", "--property=Delegate=yes"]
        command = [*scope, sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, {**os.environ, _SCOPED_ENV: "1"})
    else:
        raise LabError(
            "on cgroup v2 the lab must be the only process in its cgroup, and there is no systemd "
            "to make one. `paceline-lab demo --local` needs none."
        )


def delegate(cgroup: Path, leaf: str) -> None:
    """A v2 cgroup may hold processes or pass controllers on. Step down, so that it can."""
    (cgroup / leaf).mkdir()
    join(cgroup / leaf)
    for controller in (cgroup / "cgroup.controllers").read_text().split():
        (cgroup / "cgroup.subtree_control").write_text(f"+{controller}")


def paths_for(name: str) -> list[Path]:
    if is_v2():
        return [_own("").parent / name]
    return [_own(hierarchy) / name for hierarchy in v1_hierarchies()]


def create(cgroup: Path) -> None:
    cgroup.mkdir()
    if not is_v2() and (cgroup / "cpuset.cpus").exists():  # a v1 cpuset starts empty
        for setting in "cpuset.cpus", "cpuset.mems":
            (cgroup / setting).write_text((cgroup.parent / setting).read_text())


def join(cgroup: Path) -> None:
    (cgroup / "cgroup.procs").write_text(str(os.getpid()))


def _own(hierarchy: str) -> Path:
    return ROOT / hierarchy / _memberships()[hierarchy].lstrip("/")


def _memberships() -> dict[str, str]:
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    return {hierarchy: path for _, hierarchy, path in (line.split(":", 2) for line in lines)}
