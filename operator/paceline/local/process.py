"""Runs a command so that it gets the signals meant for it, and its end is this process's end.

Only the standard library is imported here, so that signals can be held before any thread starts.
"""

import os
import resource
import signal
from collections.abc import Mapping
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


def hold_signals() -> None:
    """Threads inherit this, so call it before importing anything that starts one, as numpy does."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _HELD)


def start(command: list[str], environment: Mapping[str, str]) -> int:
    return os.posix_spawnp(command[0], command, environment, setsigmask=(), setsigdef=_RESET)


def wait(pid: int) -> int:
    """Its exit code, or the negative of the signal that ended it."""
    while True:
        received = signal.sigwaitinfo(_HELD)
        # Ctrl-C has no sender, and the terminal has already given it to the command.
        if received.si_signo in _PASSED_ON and received.si_code <= 0:
            os.kill(pid, received.si_signo)
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)


def end_likewise(code: int) -> NoReturn:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the command's core is the one to keep
        if -code != Signals.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        signal.raise_signal(-code)
    raise SystemExit(code)
