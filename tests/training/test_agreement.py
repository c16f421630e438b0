"""The agreement's use of the job's store. Ranks are threads here, around a real TCPStore."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from paceline.wire.directive import Directive, DirectiveError
from paceline_lab.host import wait_until
from paceline_torch._agreement import polling
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.directives import Agreement, Change
from paceline_torch._agreement.nodes import node_numbers
from paceline_torch._plugins.routes.vote import first_objection

RANKS = 4


class ThreadRun:
    """Stands in for `Run`, which would take a process for each rank."""

    has_store = True

    def __init__(self, store, rank, ranks):
        self._store, self.rank, self.ranks = store, rank, ranks
        self.ended = threading.Event()

    def store(self, prefix):
        return dist.PrefixStore(prefix, self._store)


@pytest.fixture(params=["tcp", "file"])
def store(request, tmp_path):
    if request.param == "file":
        return dist.FileStore(str(tmp_path / "store"))
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def on_all_ranks(work, ranks=RANKS):
    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(work, range(ranks)))


class Follower:
    """Uses every kind of key, and may be slow to check a directive."""

    def __init__(self):
        self.may_check = threading.Event()
        self.may_check.set()
        self.objection = ""

    def check(self, directive):
        self.may_check.wait()
        if self.objection:
            raise DirectiveError(self.objection)

    def prepare(self, directive, ballot):
        ballot.swap("offer", ballot.rank ^ 1, "address")
        ballot.gather("words", "word")
        node_numbers(ballot, f"node-{ballot.rank // 2}")
        return Change(lambda: None)


class Job:
    def __init__(self, store, file):
        self._file = file
        self._step = 0
        self.followers = [Follower() for _ in range(RANKS)]
        self.runs = [ThreadRun(store, rank, RANKS) for rank in range(RANKS)]
        self.agreements = [
            Agreement("test", run, file, follower)
            for run, follower in zip(self.runs, self.followers, strict=True)
        ]

    def publish(self, generation):
        text = Directive(job_uid="job-uid", attempt=1, generation=generation).encode()
        self._file.with_suffix(".draft").write_text(text)
        self._file.with_suffix(".draft").replace(self._file)

    def follow(self, generation):
        def has_switched():
            self._step += 1
            on_all_ranks(lambda rank: self.agreements[rank].begin_step(self._step, ()))
            return all(each.state.generation == generation for each in self.agreements)

        self.publish(generation)
        wait_until("all ranks have switched", has_switched, period_s=0.02)


@pytest.fixture
def job(store, tmp_path):
    job = Job(store, tmp_path / "directive")
    for agreement in job.agreements:
        agreement.start()
    yield job
    for run, follower, agreement in zip(job.runs, job.followers, job.agreements, strict=True):
        run.ended.set()
        follower.may_check.set()
        agreement.join()


def await_keys(store, count):
    wait_until("the keys are deleted", lambda: store.num_keys() == count, period_s=0.02)


def test_any_number_of_directives_leave_one_key(store, job):
    before = store.num_keys()
    for generation in 1, 2, 3:
        assert all(on_all_ranks(lambda rank: job.agreements[rank].all_ranks_say("again")))
        job.follow(generation)
    await_keys(store, before + 1)


def test_a_late_rank_still_finds_the_directives_that_were_refused_without_it(store, job):
    before = store.num_keys()
    first, *_, late = job.agreements
    job.followers[-1].may_check.clear()
    for generation in 1, 2, 3:
        reason = job.followers[0].objection = f"unfit: number {generation}"
        job.publish(generation)
        wait_until(
            "it is refused",
            lambda reason=reason: first.state.refusal and first.state.refusal.reason == reason,
            period_s=0.02,
        )

    job.followers[-1].may_check.set()
    await_keys(store, before + 1)
    assert late.state.refusal == first.state.refusal
    job.followers[0].objection = ""
    job.follow(4)


def test_a_groups_vote_keeps_its_outcome_for_a_late_rank_and_then_leaves_nothing(store):
    before = store.num_keys()
    early = on_all_ranks(lambda _: first_objection(store, RANKS, 0.05), RANKS - 1)

    assert set(early) == {first_objection(store, RANKS, 60)}
    assert early[0].startswith("not all ranks were ready")
    assert store.num_keys() == before
    assert on_all_ranks(lambda _: first_objection(store, RANKS, 60)) == [""] * RANKS
    assert store.num_keys() == before


@pytest.mark.parametrize(
    ("names", "numbers", "is_gathered"),
    [
        ("bbaacc", [0, 0, 1, 1, 2, 2], False),
        ("aaaaaa", [0] * 6, False),
        ("abcdef", list(range(6)), False),
        ("ababcc", [0, 1, 0, 1, 2, 2], True),
        ("aaaabb", [0, 0, 0, 0, 1, 1], True),
        ("abbcca", [0, 1, 1, 2, 2, 0], True),
    ],
)
def test_ranks_read_all_nodes_only_in_an_irregular_layout(store, names, numbers, is_gathered):
    def work(rank):
        ballot = Ballot("test", "0", ThreadRun(store, rank, len(names)))
        return node_numbers(ballot, names[rank])

    assert on_all_ranks(work, len(names)) == [numbers] * len(names)
    assert store.check(["test/0/nodes/names/all"]) is is_gathered


@pytest.mark.parametrize(
    ("is_urgent", "waited_s", "pause_s"),
    [(True, 0, 0.2), (True, 10, 1), (True, 50, 2), (False, 0, 2), (False, 50, 2)],
)
def test_4000_ranks_poll_quickly_only_while_training_has_just_stopped(
    monkeypatch, is_urgent, waited_s, pause_s
):
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    poller = polling.Poller(4000, 60, is_urgent=is_urgent)
    monkeypatch.setattr(time, "monotonic", lambda: waited_s)

    assert poller.next_pause_s() == pytest.approx(pause_s)
