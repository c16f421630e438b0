"""The lab's own commands, and that it leaves the machine as it found it."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from harness import LAB_COMMAND, Lab, skip_without_privilege
from paceline_lab.host import LabError, run, wait_until
from paceline_lab.janitor import Janitor


def machine_state():
    sysctls = "vm/overcommit_memory", "kernel/panic", "net/ipv4/ip_forward"
    return {
        "namespaces": run("ip", "netns", "list"),
        "links": run("ip", "-brief", "link"),
        "routes": run("ip", "route"),
        "cgroups": sorted(Path("/sys/fs/cgroup").rglob("paceline-*-node-?")),
        "sysctls": [Path("/proc/sys", name).read_text() for name in sysctls],
    }


def processes_naming(folder):
    def names_it(process):
        try:
            return bytes(folder) in (process / "cmdline").read_bytes()
        except OSError:
            return False

    return list(filter(names_it, Path("/proc").glob("[0-9]*")))


@pytest.fixture
def new_lab(tmp_path):
    """After the test, nothing of it may be left."""
    skip_without_privilege()
    lab, before = Lab(tmp_path / "lab"), machine_state()
    with Janitor(lab.folder):
        yield lab
        wait_until("the lab's folder is gone", lambda: not lab.folder.exists(), timeout_s=30)
        assert machine_state() == before
    assert processes_naming(lab.folder) == []


def test_up_prints_what_a_shell_needs_and_down_removes_it_all(new_lab):
    outside = machine_state()
    exports = new_lab("up")

    nodes = run("sh", "-c", f"{exports}\nkubectl get nodes --no-headers --cache-dir=''")
    assert [line.split()[:2] for line in nodes.splitlines()] == [
        [f"node-{number}", "Ready"] for number in range(1, 5)
    ]
    assert all(machine_state()[part] == outside[part] for part in ("links", "routes", "sysctls"))
    with pytest.raises(LabError, match="already up"):
        new_lab("up")
    with pytest.raises(LabError, match="there is no node node-9"):
        new_lab("fault", "delay", "node-1", "node-9", "5ms")
    new_lab("down")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_an_interrupted_start_leaves_nothing(new_lab, ending):
    with subprocess.Popen([LAB_COMMAND, "up"], env=new_lab.environment, process_group=0) as up:
        wait_until("a node boots", (new_lab.folder / "logs/node-4-containerd.log").exists)
        os.killpg(up.pid, ending)

    assert up.returncode != 0


def test_a_failed_start_says_why_and_leaves_nothing(new_lab, tmp_path, monkeypatch):
    broken = tmp_path / "umount"
    broken.write_text("#!/bin/sh\necho out of order >&2; exit 1\n")
    broken.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    with pytest.raises(LabError, match=r"(?s)node-\d has stopped.*out of order"):
        new_lab("up")


def test_a_fault_without_a_lab_says_how_to_start_one(tmp_path):
    with pytest.raises(LabError, match=r"no lab is up.*paceline-lab up"):
        Lab(tmp_path)("fault", "clear")
