"""Records everything that a lab makes before it exists, so that it can always be undone."""

import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from paceline_lab.host import Argument, LabError, run, wait_until

# The child records itself, and runs only if that worked. No crash can then leave it unknown.
_RECORD_THEN_RUN = 'read -r stat < /proc/$$/stat && echo "$stat" > "$0" && exec "$@"'
_LOG_LINES_SHOWN = 12


@dataclass(frozen=True)
class _Process:
    pid: int
    started: str
    """Tells it from a later process with the same number."""

    @classmethod
    def running(cls, stat_file: Path) -> Self | None:
        try:
            stat = stat_file.read_text()
        except OSError:
            return None
        fields = stat.rpartition(")")[2].split()
        return cls(int(stat.split()[0]), fields[19]) if fields and fields[0] != "Z" else None

    @property
    def alive(self) -> bool:
        return self == _Process.running(Path(f"/proc/{self.pid}/stat"))


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.logs = folder / "logs"
        self._entries = folder / "paceline-ledger"
        # Process numbers mean nothing after a reboot.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._processes = self._entries / f"processes-{boot}"

    @classmethod
    def create(cls, folder: Path) -> Self:
        ledger = cls(folder)
        if ledger.exists:
            if ledger.in_use:
                raise LabError(f"a lab is already up in {folder}. End it with `paceline-lab down`.")
            ledger.undo()
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise LabError(f"{folder} holds something other than a lab. Name a new folder.")
        ledger._processes.mkdir(parents=True)
        folder.chmod(0o700)
        ledger.logs.mkdir()
        (ledger._entries / "creator").write_text(Path("/proc/self/stat").read_text())
        return ledger

    @property
    def exists(self) -> bool:
        return self._entries.is_dir()

    @property
    def in_use(self) -> bool:
        records = [self._entries / "creator", *self._processes.glob("*")]
        return any(process and process.alive for process in map(_Process.running, records))

    def start(
        self,
        name: str,
        command: Sequence[Argument],
        env: Mapping[str, str],
        stdin: int | None = None,
    ) -> None:
        """Start a process that outlives this one, with its output in `logs`."""
        if stdin is None:
            source: tuple[object, ...] = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
        else:
            source = (os.POSIX_SPAWN_DUP2, stdin, 0)
        self.log(name).touch()
        log = (os.POSIX_SPAWN_OPEN, 1, self.log(name), os.O_WRONLY | os.O_APPEND, 0)
        os.posix_spawn(
            "/bin/sh",
            ("sh", "-c", _RECORD_THEN_RUN, self._processes / name, *command),
            env,
            file_actions=[source, log, (os.POSIX_SPAWN_DUP2, 1, 2)],
            setsid=True,
        )

    def pid(self, name: str) -> int:
        record = self._processes / name
        return wait_until(f"{name} has started", lambda: _Process.running(record)).pid

    def kill(self, name: str) -> list[str]:
        """Returns the command that it ran, or nothing if it was not running."""
        record, command = self._processes / name, []
        if (process := _Process.running(record)) and process.alive:
            command = Path(f"/proc/{process.pid}/cmdline").read_text().split("\0")[:-1]
            os.kill(process.pid, signal.SIGKILL)
            wait_until(f"{name} has ended", lambda: not process.alive, period_s=0.02)
        record.unlink(missing_ok=True)
        return command

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def check_processes(self) -> None:
        """Raise, with the end of its log, if one has stopped."""
        for record in self._processes.iterdir():
            if (process := _Process.running(record)) and not process.alive:
                raise LabError(f"{record.name} has stopped:\n{log_tail(self.log(record.name))}")

    def note_namespace(self, name: str) -> None:
        self._note("namespaces", name)

    def note_cgroup(self, path: Path) -> None:
        self._note("cgroups", str(path))

    def undo(self) -> None:
        """Remove what is recorded, and then the folder. An interrupted undo can be repeated."""
        if not self.exists:
            return
        closed = self._processes.with_suffix(".closed")
        with contextlib.suppress(FileNotFoundError):
            self._processes.rename(closed)
        processes = list(filter(None, map(_Process.running, closed.glob("*"))))
        for process in processes:
            if process.alive:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
        wait_until("the lab's processes end", lambda: not any(p.alive for p in processes))
        cgroups = list(map(Path, self._noted("cgroups")))
        wait_until("the lab's cgroups are empty", lambda: all(map(_remove_cgroup, cgroups)))
        for name in self._noted("namespaces"):
            if Path("/run/netns", name).exists():
                run("ip", "netns", "delete", name)
        run("rm", "-rf", "--one-file-system", self.folder)

    def _note(self, kind: str, value: str) -> None:
        with (self._entries / kind).open("a") as file:
            file.write(value + "\n")

    def _noted(self, kind: str) -> list[str]:
        file = self._entries / kind
        return file.read_text().splitlines() if file.exists() else []


def log_tail(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
    return "\n".join(f"  {line[:300]}" for line in lines)


def _remove_cgroup(top: Path) -> bool:
    for folder, _, _ in os.walk(top, topdown=False):
        with contextlib.suppress(OSError):
            Path(folder).rmdir()
    return not top.exists()
