"""Runs one program with and without Paceline, side by side, and sees both jobs to their ends."""

import contextlib
import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from aggregators import Processes
from paceline.wire import channels
from transparency.board import POLL_S, STOCK, WATCHED, Board, Journal
from transparency.directing import DIRECTIVE_FILE, JOB_UID, Director
from transparency.programs import REDUCE, Program

_LIBRARY = Path(importlib.util.find_spec("paceline_torch").origin).parents[1]
_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_ALGO": "Ring",  # its trees would join every pair of four nodes
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # deterministic mode demands it
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or looking for a GPU would leave us unable to fork
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCHINDUCTOR_DETERMINISTIC": "1",  # or a GPU's kernels are chosen by timing them
    # A cached graph would hand one job what the other has compiled. Kernels stay cached, since
    # they are looked up by their source.
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
}
_COMPILING_S = 240
"""With no kernel cached, on a busy machine."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All that a rank is told."""

    program: Program
    folder: Path
    compiler: str = "inductor"
    fault: str = ""
    """The name of one in `faults`."""
    timeout_s: int = 90
    """Of the job's process group."""
    letting_go_s: int = 20
    """How long a thread that has been told to end may take over it."""

    bootstrap = str(_LIBRARY / channels.BOOTSTRAP_FOLDER)

    @property
    def instrumentation(self):
        return {
            channels.JOB_UID_ENV: JOB_UID,
            channels.ATTEMPT_ENV: "1",
            channels.TELEMETRY_DIR_ENV: str(self.folder),
            channels.DIRECTIVE_FILE_ENV: str(self.folder / DIRECTIVE_FILE),
            channels.MAX_ACTIVATIONS_ENV: "16",
            "PACELINE_SOCKET_IFNAME": "lo",
        }


class ForkServer:
    def __init__(self):
        self._process = subprocess.Popen(
            [sys.executable, "-m", "transparency.forkserver"],
            env=os.environ | _VARIABLES | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            text=True,
        )

    def launch(self, setup):
        (setup.folder / "setup").write_bytes(pickle.dumps(setup))
        print(setup.folder, file=self._process.stdin, flush=True)

    def check_alive(self):
        assert self._process.poll() is None, "the fork server has died"

    def close(self):
        self._process.kill()
        self._process.communicate()


class Job:
    """The ranks of one side."""

    def __init__(self, setup, side):
        self._setup, self._board, self.side = setup, Board(setup.folder), side
        self.ranks = range(setup.program.ranks)

    @property
    def statuses(self):
        """None for a rank that is running."""
        return [self._board.read(f"{self.side}-{rank}-status") for rank in self.ranks]

    @property
    def has_failed(self):
        """Whether a rank has ended before the end of its script."""
        ended = (rank for rank, status in enumerate(self.statuses) if status is not None)
        return not all(self._board.read(f"{self.side}-{rank}-finished") for rank in ended)

    def journal(self, rank):
        return Journal(self._setup.folder, self.side, rank)

    def log(self, rank):
        return (self._setup.folder / f"{self.side}-{rank}.log").read_text(errors="replace")

    def send_signal(self, number):
        for rank, status in enumerate(self.statuses):
            if status is None and (pid := self._board.read(f"{self.side}-{rank}-pid")):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)


@dataclass
class Trial:
    setup: Setup
    stock: Job
    watched: Job
    director: Director


def run_trial(server, setup):
    board = Board(setup.folder)
    with contextlib.closing(Processes(setup.folder)) as aggregators:
        aggregator = aggregators.start() if setup.program.is_sent(REDUCE) else None
        director = Director(setup, board, aggregator)
        trial = Trial(setup, Job(setup, STOCK), Job(setup, WATCHED), director)
        server.launch(setup)
        try:
            _see_through(trial, server, board)
        finally:
            trial.stock.send_signal(signal.SIGKILL)
            trial.watched.send_signal(signal.SIGKILL)
    director.act()
    return trial


def _see_through(trial, server, board):
    """A rank that fails or hangs ends its job, as under torchrun. Each says where it was."""
    stock, watched = trial.stock, trial.watched
    patience_s = trial.setup.timeout_s + _COMPILING_S
    progress, moved_at = None, time.monotonic()
    while None in stock.statuses + watched.statuses:
        time.sleep(2 * POLL_S)
        server.check_alive()
        trial.director.act()
        if (written := _bytes_written(trial.setup.folder)) != progress:
            progress, moved_at = written, time.monotonic()

        is_hung = time.monotonic() - moved_at > patience_s
        if stock.has_failed or (is_hung and board.read("abandoned")):
            stock.send_signal(signal.SIGUSR1)
        if is_hung or watched.has_failed or stock.has_failed:
            watched.send_signal(signal.SIGUSR1)
            if not board.read("abandoned"):
                board.post("abandoned")  # the stock job goes on alone, to show that it can
                moved_at = time.monotonic()


def _bytes_written(folder):
    return sum(journal.stat().st_size for journal in folder.glob("*.journal"))
