"""A real process behind its lifeline, as a node's agent sees it."""

import ctypes
import multiprocessing
import os
import signal
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from paceline.lifelines import SILENT_AFTER_S, Lifelines, SilentRanks
from paceline.wire.channels import TELEMETRY_DIR_ENV
from paceline_lab.host import wait_until
from paceline_torch import observe
from paceline_torch._lifeline import Lifeline

HOLDS_GIL, GONE, UNEXPLAINED = SilentRanks((3,), ()), SilentRanks((), (3,)), SilentRanks()


@pytest.fixture
def lifelines(tmp_path, monkeypatch):
    monkeypatch.setenv(TELEMETRY_DIR_ENV, str(tmp_path))
    return Lifelines(tmp_path)


@pytest.fixture
def gil_holder(lifelines):
    """Rank 3, inside a call that keeps the GIL for good."""

    def work():
        Lifeline(3).start()
        wait_for(lifelines, HOLDS_GIL)
        ready.set()
        ctypes.PyDLL(None).pause()

    context = multiprocessing.get_context("fork")
    ready = context.Event()
    process = context.Process(target=work)
    process.start()
    assert ready.wait(60)
    yield process
    process.kill()
    process.join()


def wait_for(lifelines, wanted):
    wait_until(f"it reads {wanted}", lambda: lifelines.poll((), 0) == wanted, period_s=0.01)


def has_stopped(pid):
    stats = Path(f"/proc/{pid}/task").glob("*/stat")
    return all(stat.read_text().rpartition(") ")[2].startswith("T") for stat in stats)


def test_a_process_that_keeps_the_gil_shows_life_again_and_again(lifelines, gil_holder):
    for _ in range(20):
        wait_for(lifelines, HOLDS_GIL)


def test_a_frozen_process_shows_none(lifelines, gil_holder):
    os.kill(gil_holder.pid, signal.SIGSTOP)
    wait_until("it has stopped", lambda: has_stopped(gil_holder.pid))

    assert [lifelines.poll((), 0) for _ in range(3)] == [UNEXPLAINED] * 3


def test_a_killed_process_is_gone(lifelines, gil_holder):
    gil_holder.kill()

    wait_for(lifelines, GONE)


def test_a_rank_is_not_asked_until_it_has_fallen_silent(lifelines, gil_holder):
    gil_holder.kill()
    gil_holder.join()

    assert lifelines.poll([3], 0) == UNEXPLAINED
    assert lifelines.poll((), SILENT_AFTER_S - 1) == UNEXPLAINED
    assert lifelines.poll((), SILENT_AFTER_S) == GONE


def test_stopping_leaves_nothing_behind(lifelines, tmp_path):
    def held():
        return threading.enumerate(), sorted(Path("/proc/self/fd").iterdir())

    before, lifeline = held(), Lifeline(3)
    lifeline.start()
    wait_for(lifelines, HOLDS_GIL)

    lifeline.stop()

    assert held() == before
    assert not list(tmp_path.iterdir())


def test_what_is_no_pipe_says_nothing(lifelines, tmp_path):
    os.mkfifo(tmp_path / "elsewhere")
    (tmp_path / "rank-0.lifeline").symlink_to("elsewhere")
    (tmp_path / "rank-1.lifeline").write_text("alive")
    (tmp_path / "rank-2.lifeline").touch()
    (tmp_path / "rank-3.lifeline").mkdir()

    assert [lifelines.poll((), 0) for _ in range(2)] == [UNEXPLAINED] * 2


def test_ranks_that_end_with_no_farewell_are_gone_although_their_forks_live_on(gang):
    release, hold = os.pipe()

    def work(_rank):
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        observe(optimizer)
        for _ in range(2):
            dist.all_reduce(torch.ones(1))
            optimizer.step()
        if not os.fork():
            os.close(hold)
            os.read(release, 1)
            os._exit(0)

    try:
        gang.run(work, ranks=2)

        wait_for(Lifelines(gang.folder), SilentRanks((), (0, 1)))
    finally:
        os.close(hold)
        os.close(release)
