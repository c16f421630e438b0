"""Runs a command so that it gets the signals meant for it, and its end is this process's end.

Only the standard library is imported here, so that signals can be held before any thread starts.
"""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from signal import Signals
from typing import NoReturn

_PASSED_ON = {
    Signals.SIGHUP,
    Signals.SIGINT,
    Signals.SIGQUIT,
    Signals.SIGTERM,
    Signals.SIGUSR1,
    Signals.SIGUSR2,
}
_HELD = _PASSED_ON | {Signals.SIGCHLD}
# Python ignores these, and a child would inherit that.
_RESET = Signals.SIGPIPE, Signals.SIGXFSZ
_WITNESS = """
import os, signal
while number := os.read(0, 1):
    os.write(1, b"y" if signal.sigtimedwait(number, 0.2) else b"n")
"""


def hold_signals() -> None:
    """Threads inherit this, so call it before importing anything that starts one, as numpy does."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _HELD)


class Witness:
    """Tells a signal for this process alone from one for its whole group, which look alike.

    The terminal, `timeout` and systemd signal all processes, and so the command needs no copy.
    The witness is one more process in the group, and nobody has reason to signal it alone.
    """

    def __init__(self) -> None:
        """Call `hold_signals` first, so that the witness holds them from its start."""
        # The interpreter's real path, so that `pkill -f paceline` does not match a venv's name.
        command = Path(sys.executable).resolve(), "-I", "-S", "-c", _WITNESS
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0)

    def has_received(self, number: int) -> bool:
        questions, answers = self._process.stdin, self._process.stdout
        assert questions and answers, "both are pipes"  # noqa: PT018
        try:
            questions.write(bytes([number]))
        except BrokenPipeError:
            return False
        return answers.read(1) == b"y"

    def __enter__(self) -> "Witness":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()


def start(command: list[str], environment: Mapping[str, str]) -> int:
    def spawn(words: list[str]) -> int:
        return os.posix_spawnp(words[0], words, environment, setsigmask=(), setsigdef=_RESET)

    try:
        return spawn(command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A file with no `#!` line is a shell script, as it is to `env` and to any shell.
    return spawn(["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]])


def wait(pid: int, witness: Witness) -> int:
    """The command's exit code, or the negative of the signal that ended it."""
    while True:
        number = signal.sigwaitinfo(_HELD).si_signo
        if number in _PASSED_ON:
            _pass_on(number, pid, witness)
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)


def _pass_on(number: int, pid: int, witness: Witness) -> None:
    is_for_group = witness.has_received(number)
    if is_for_group:
        signal.sigtimedwait({number}, 0)  # `timeout` signals its child, and then the group too
    if not is_for_group or os.getpgid(pid) != os.getpgrp():
        os.kill(pid, number)


def end_likewise(code: int) -> NoReturn:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the command's core is the one to keep
        if -code != Signals.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        signal.raise_signal(-code)
    raise SystemExit(code)
