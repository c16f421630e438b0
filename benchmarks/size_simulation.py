"""Runs the real agreement on thousands of simulated ranks.

Every request goes to a real store, but time is simulated: the store serves one request at a time,
each for as long as a real TCPStore has been measured to take. No rank trains or opens a socket. In
place of a remedy's own work, each makes the calls on the store that a real rank has made for it.
"""

import math
import random
import tempfile
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

from torch._C._distributed_c10d import PrefixStore, Store

from paceline.wire.directive import Directive
from paceline.wire.records import Position
from paceline_torch._agreement import directives, polling
from paceline_torch._agreement.ballot import Ballot
from paceline_torch._agreement.directives import Agreement, Change
from paceline_torch._agreement.nodes import node_numbers
from paceline_torch._plugins.routes import vote
from size_clock import Clock, Event
from size_meter import MeteredStore, Request, Share
from size_ranks import RANKS_A_NODE

STEP_S = 4.0
ROUND_TRIP_S = 0.0005
_FIRST_STEPS = 2
"""Those before the directive, from which the ranks learn how long a step takes."""
_MOST_STEPS = 200
_AGREEMENTS_OWN = "directive", "checked", "prepared", "step", "met", "left", "closed", "nodes"


class Calls(NamedTuple):
    """What a remedy asks of the store in one of its phases, beyond the agreement itself."""

    votes: int = 0
    messages: int = 0
    """Keys that a rank writes for a neighbour."""
    decisions: int = 0

    @classmethod
    def of(cls, log: Sequence[Request]) -> "Calls":
        votes = {request.key for request in log if request.key.endswith("/votes")}
        outcomes = {key.removesuffix("/votes") + end for key in votes for end in ("", "/outcome")}
        kinds = Counter(request.kind for request in log if request.key not in outcomes)
        return cls(len(votes), kinds["write"], kinds["decide"])


class Script(NamedTuple):
    finds_nodes: bool = False
    beforehand: Calls = Calls()
    at_the_switch: Calls = Calls()
    """While training stands still."""

    @classmethod
    def of(cls, log: Sequence[Request]) -> "Script":
        """From what a real rank has done."""

        def topic(request: Request) -> str:
            """A key is paceline/RUN/AGREEMENT/NUMBER/TOPIC/..., or has no number."""
            return request.key.split("/")[:5][-1]

        remedys = [request for request in log if topic(request) not in _AGREEMENTS_OWN]
        return cls(
            finds_nodes=any(topic(request) == "nodes" for request in log),
            beforehand=Calls.of([request for request in remedys if not request.holds_training]),
            at_the_switch=Calls.of([request for request in remedys if request.holds_training]),
        )


class Outcome(NamedTuple):
    share: Share
    """The greatest that any rank has."""
    stall_s: float
    """How long the directive has held the job, at all steps together."""
    delay_s: float
    """From the directive's arrival to the switch."""
    keys_left: int


def simulate(script: Script, ranks: int, store: Store, service_s: float) -> Outcome:
    """
    Args:
        service_s: How long the store takes for a request.
    """
    clock, keys = Clock(), store.num_keys()
    threads = SimpleNamespace(Thread=clock.thread, Lock=threading.Lock)
    new_switch: Any = directives._Switch
    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        for module in directives, polling, vote:
            patches.enter_context(patch.object(module, "time", clock))
        patches.enter_context(patch.object(directives, "threading", threads))
        patches.enter_context(
            patch.object(directives, "_Switch", lambda *of: new_switch(*of, Event(clock)))
        )
        job = _Job(clock, ranks, service_s, Path(folder) / "directive")
        job.members = [_Rank(job, rank, store, script) for rank in range(ranks)]
        for member in job.members:
            clock.thread(member.train, "training", daemon=True).start()
        clock.run()
    share = Share.greatest([Share.of(member.meter.log) for member in job.members])
    return Outcome(share, job.stall_s, job.switched_at - job.published_at, store.num_keys() - keys)


class _Job:
    """What the ranks share: the store's queue, and the collective that ends each step."""

    def __init__(self, clock: Clock, ranks: int, service_s: float, file: Path) -> None:
        self.clock, self.ranks, self.file = clock, ranks, file
        self.members: list[_Rank] = []
        self.ended = Event(clock)
        self.stall_s = 0.0
        self.published_at = self.switched_at = math.inf
        self._service_s = service_s
        self._store_is_free_at = 0.0
        self._step_began_at = 0.0
        self._computing = 0
        self._step_ends = Event(clock)

    def wait_for_the_store(self) -> None:
        now = self.clock.monotonic()
        self._store_is_free_at = max(now, self._store_is_free_at) + self._service_s
        self.clock.sleep(self._store_is_free_at + ROUND_TRIP_S - now)

    def compute(self, step: int) -> None:
        """A step ends on all ranks at once, a step's time after the last has begun to compute."""
        self._computing += 1
        if self._computing < self.ranks:
            self._step_ends.wait()
            return
        self._step_ends.set(after_s=STEP_S)
        self._step_ends, self._computing = Event(self.clock), 0
        self._last_has_begun(step)
        self.clock.sleep(STEP_S)

    def _last_has_begun(self, step: int) -> None:
        now = self.clock.monotonic()
        self.stall_s += now - self._step_began_at
        self._step_began_at = now + STEP_S

        agreements = [member.agreement for member in self.members]
        if refusal := agreements[0].state.refusal:
            raise RuntimeError(refusal.reason)
        if step == _MOST_STEPS:
            raise TimeoutError("the ranks have not finished with the directive")
        if step == _FIRST_STEPS:
            self.file.write_text(Directive(job_uid="size", attempt=1, generation=1).encode())
            self.published_at = now
            for member in self.members:
                member.meter.log.clear()
        if agreements[0].state.generation:
            self.switched_at = min(self.switched_at, now)
        if all(each._number and each._sweeper.is_done for each in agreements):
            self.ended.set()


class _Rank:
    """It is both the agreement's `Run` and what the agreement directs."""

    has_store = True

    def __init__(self, job: _Job, rank: int, store: Store, script: Script) -> None:
        self.rank, self.ranks, self.ended = rank, job.ranks, job.ended
        self._job, self._script = job, script
        self.meter = MeteredStore(store, job.wait_for_the_store)
        run: Any = self
        self.agreement = Agreement("remedies", run, job.file, self, self._fall_out_of_phase)
        self._phase_s = random.Random(rank).uniform(0, 4 * polling.background_period_s(job.ranks))

    def train(self) -> None:
        self.agreement.start()
        step = 0
        while not self.ended.is_set():
            self.agreement.begin_step(step, (Position("0", step),))
            self._job.compute(step)
            step += 1

    def store(self, prefix: str) -> Store:
        return PrefixStore(f"paceline/simulated/{prefix}", self.meter)

    def check(self, directive: Directive) -> None:
        pass

    def prepare(self, directive: Directive, ballot: Ballot) -> Change:
        if self._script.finds_nodes:
            node_numbers(ballot, f"node-{self.rank // RANKS_A_NODE}")
        self._talk(ballot, "beforehand", self._script.beforehand)
        for number in range(self._script.beforehand.votes):
            ballot.meet(f"vote/{number}")
        return Change(partial(self._switch, ballot))

    def _switch(self, ballot: Ballot) -> None:
        self._talk(ballot, "switch", self._script.at_the_switch)
        for number in range(self._script.at_the_switch.votes):
            if objection := vote.first_objection(ballot.store(str(number)), self.ranks, 60):
                raise RuntimeError(objection)

    def _talk(self, ballot: Ballot, phase: str, calls: Calls) -> None:
        for number in range(calls.decisions):
            ballot.decide(f"{phase}/decision/{number}", "alike")
        for number in range(calls.messages):
            ballot.tell(f"{phase}/message/{number}", (self.rank + 1) % self.ranks, "an address")
        for number in range(calls.messages):
            ballot.hear(f"{phase}/message/{number}", (self.rank - 1) % self.ranks)

    def _fall_out_of_phase(self) -> None:
        """Real ranks have polled for hours when a directive comes, and no longer do so together."""
        if self._phase_s:
            self._job.clock.sleep(self._phase_s)
            self._phase_s = 0.0
