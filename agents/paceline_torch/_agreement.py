"""How all ranks come to follow a directive at one step, or none does.

Every step starts a round on a CPU group, in the background. Rank 0 shares the directive if it is
new, every rank judges it, and rank 0 shares the first objection. Each rank takes the outcome at
the start of the same later step. No rank may go on without it: mixed plans deadlock.
"""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Generic, TypeVar

import torch
import torch.distributed as dist

from paceline.pipeline import PlanError
from paceline.wire.channels import ATTEMPT_ENV, DIRECTIVE_FILE_ENV, JOB_UID_ENV
from paceline.wire.directive import MAX_DIRECTIVE_BYTES, Directive, DirectiveError
from paceline.wire.records import MAX_TEXT_LENGTH, Refusal
from paceline_torch._adapter_c10d import new_own_group
from paceline_torch._background import Background

LAG_STEPS = 2
"""A round has this long to finish, which keeps it off the critical path even on a slow link."""
# A round must outlast any pause between steps. Waiting for its outcome has the user's time-out.
_ROUND_TIMEOUT = timedelta(days=1)

Prepared = TypeVar("Prepared")


class DirectiveFile:
    """The pod's annotation, as the kubelet projects it."""

    def __init__(self, path: Path) -> None:
        self._path, self._last = path, b""

    def news(self) -> bytes:
        """The content, if it has changed; else nothing."""
        try:
            # Opened anew each time, because the kubelet swaps a link.
            with self._path.open("rb") as file:
                text = file.read(MAX_DIRECTIVE_BYTES + 1).strip()
        except OSError:
            return b""
        last, self._last = self._last, text
        return b"" if text == last else text


@dataclass
class Judge:
    """One rank's checks. All ranks make them, since each has its own environment and version."""

    check_content: Callable[[Directive], None]
    generation: int = 0
    job_uid: str | None = field(default_factory=lambda: os.environ.get(JOB_UID_ENV))
    attempt: str | None = field(default_factory=lambda: os.environ.get(ATTEMPT_ENV))

    def check(self, directive: Directive) -> None:
        # A pod that another operator runs is told neither. Its annotation is its own all the same.
        if self.job_uid not in (None, directive.job_uid):
            raise DirectiveError("stale: it is meant for another job")
        if self.attempt not in (None, str(directive.attempt)):
            raise DirectiveError(f"stale: it is meant for attempt {directive.attempt}")
        if directive.generation <= self.generation:
            raise DirectiveError(
                f"stale: generation {directive.generation} is not after {self.generation}"
            )
        self.check_content(directive)


class Agreement(Generic[Prepared]):
    def __init__(
        self,
        check: Callable[[Directive], None],
        prepare: Callable[[dist.ProcessGroup, Directive], Prepared | Refusal],
        file_name: str | None = None,
    ) -> None:
        """A collective call.

        Args:
            check: Raises DirectiveError or PlanError, to object.
            prepare: Ends the round of an accepted directive, and may use the round's group.
            file_name: Another file to follow, beside the usual one.
        """
        group, file = new_own_group(_ROUND_TIMEOUT), os.environ.get(DIRECTIVE_FILE_ENV)
        path = file and (Path(file).with_name(file_name) if file_name else Path(file))
        rounds = _Rounds(group, DirectiveFile(path).news if path else bytes, Judge(check))

        def run_round() -> Prepared | Refusal | None:
            outcome = rounds.run()
            return prepare(group, outcome) if isinstance(outcome, Directive) else outcome

        self._run_round = run_round
        self._pending: deque[Future[Prepared | Refusal | None]] = deque()
        self._worker = Background("paceline-agreement")

    def next_step(self, timeout_s: float) -> Prepared | Refusal | None:
        """Start this step's round, and return the outcome that is due now."""
        self._pending.append(self._worker.submit(self._run_round))
        if len(self._pending) <= LAG_STEPS:
            return None
        try:
            return self._pending.popleft().result(timeout_s)
        except TimeoutError:
            raise RuntimeError(
                f"the ranks have not reached each other over gloo for {timeout_s:g} s, and so "
                "cannot agree on a plan. Is a rank stuck, or GLOO_SOCKET_IFNAME's interface down?"
            ) from None


@dataclass
class _Rounds:
    """Uses broadcast and gather alone: a ring would cross a slow link once for every rank.

    It calls the group's own methods, which still finish a round after destroy_process_group().
    """

    group: dist.ProcessGroup
    news: Callable[[], bytes]
    judge: Judge

    def run(self) -> Directive | Refusal | None:
        text = _share(self.group, self.news() if self.group.rank() == 0 else b"")
        if not text:
            return None
        directive, objection = None, ""
        try:
            directive = Directive.decode(text)
            self.judge.check(directive)
        except (DirectiveError, PlanError) as error:
            objection = str(error)

        objection = first_objection(self.group, objection)
        if objection or directive is None:
            return Refusal(reason=objection, remediation=directive.remediation if directive else "")
        self.judge.generation = directive.generation
        return directive


def first_objection(group: dist.ProcessGroup, own: str) -> str:
    """On every rank, the objection of the lowest rank that has one."""
    voters = group.size() if group.rank() == 0 else 0
    votes = [_padded(b"", MAX_TEXT_LENGTH) for _ in range(voters)]
    group.gather(votes, _padded(own.encode(), MAX_TEXT_LENGTH), 0).wait()
    first = next((bytes(vote.tolist()).rstrip(b"\0") for vote in votes if vote.any()), b"")
    return _share(group, first).decode(errors="ignore")


def _share(group: dist.ProcessGroup, data: bytes) -> bytes:
    """Rank 0's bytes, on every rank."""
    size = torch.tensor([len(data)], dtype=torch.int64, device="cpu")
    group.broadcast(size, 0).wait()
    if not size:
        return b""
    payload = _padded(data, int(size))
    group.broadcast(payload, 0).wait()
    return bytes(payload.tolist())


def swap(group: dist.ProcessGroup, peer: int, data: bytes, size: int) -> bytes:
    """Trade texts of up to `size` bytes with one other rank, which must do the same."""
    theirs = _padded(b"", size)
    for work in group.recv([theirs], peer, 0), group.send([_padded(data, size)], peer, 0):
        work.wait()
    return bytes(theirs.tolist()).rstrip(b"\0")


def _padded(data: bytes, size: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data[:size].ljust(size, b"\0")), dtype=torch.uint8)
