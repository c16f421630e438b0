"""Stands in for the operator: it sends a program's directives, and reads the ranks' answers."""

import itertools
import json
import random
import time
from dataclasses import dataclass, replace

from aggregators import ticket
from paceline.pipeline import Problem, plan
from paceline.wire.channels import CHECKPOINT_FILE, PULSES_SUFFIX, STEPS_SUFFIX
from paceline.wire.directive import Directive, ProbeRequest, Reduction
from paceline.wire.reconnect import MAX_BUDGET_MS, Reconnection
from transparency import programs
from transparency.board import WATCHED
from transparency.programs import CHECKPOINT, MICROBATCHES

JOB_UID, DIRECTIVE_FILE = "job-uid", "directive.json"
_MOST_SENDS = 3
_PASSING_REFUSALS = "absent:", "uneven:"
"""On a busy machine a rank may miss the agreed step. The operator would ask again, too."""


@dataclass
class Request:
    """One `direct` action, and what came of it."""

    index: int
    remedies: tuple[str, ...]
    settles_at: int
    directive: Directive | None = None
    sends: int = 0
    sent_at: float = 0.0
    is_answered: bool = False
    refusal: str = ""


class Director:
    def __init__(self, setup, board, aggregator):
        self._program, self._folder, self._board = setup.program, setup.folder, board
        self._aggregator, self._patience_s = aggregator, setup.timeout_s
        self._generations = itertools.count(1)
        self._dice = random.Random(self._program.seed)
        actions, ranks = self._program.actions, range(self._program.ranks)
        self.requests = [
            Request(index, action.remedies, actions.index(programs.SETTLE, index))
            for index, action in enumerate(actions)
            if action.name == "direct"
        ]
        self.steps = [_Records(self._folder / f"rank-{rank}{STEPS_SUFFIX}") for rank in ranks]
        self.heartbeats = [_Records(self._folder / f"rank-{rank}{PULSES_SUFFIX}") for rank in ranks]

    def act(self):
        """Called again and again while the job runs."""
        for records in *self.steps, *self.heartbeats:
            records.read_on()
        request = next((each for each in self.requests if not self._is_settled(each)), None)
        if not request or not self._all_have_reached(request.index):
            return
        if not request.directive:
            self._send(request)
        if not self._all_have_reached(request.settles_at):
            request.sent_at = time.monotonic()  # they are busy with something else
            return

        refusal = self._answer(request.directive, request.remedies)
        if refusal is None:
            if time.monotonic() - request.sent_at > self._patience_s:
                self._board.post(f"settled-{request.settles_at}")
        elif refusal.startswith(_PASSING_REFUSALS) and request.sends < _MOST_SENDS:
            self._send(request)
        else:
            request.is_answered, request.refusal = True, refusal
            self._board.post(f"settled-{request.settles_at}")

    def steps_under(self, request):
        """For each rank, the records of the steps in which the request's directive was in force."""
        generation = request.directive.generation if request.directive else None
        return [
            [step for step in steps if step["directive"]["generation"] == generation]
            for steps in self.steps
        ]

    def _is_settled(self, request):
        return self._board.read(f"settled-{request.settles_at}")

    def _all_have_reached(self, index):
        ranks = range(self._program.ranks)
        return all(self._board.read(f"{WATCHED}-{rank}-reached-{index}") for rank in ranks)

    def _send(self, request):
        generation = next(self._generations)
        fields = {}
        for remedy in request.remedies:
            fields |= self._instruction(remedy, generation)
        request.directive = Directive(
            job_uid=JOB_UID,
            attempt=1,
            generation=generation,
            remediation=f"r{generation}",
            **fields,
        )
        request.sends, request.sent_at = request.sends + 1, time.monotonic()
        draft = self._folder / "draft"
        draft.write_text(request.directive.encode())
        draft.replace(
            self._folder / (CHECKPOINT_FILE if CHECKPOINT in request.remedies else DIRECTIVE_FILE)
        )

    def _instruction(self, remedy, generation):
        ranks = self._program.ranks
        match remedy:
            case programs.REPLAN:
                return {"pipeline_order": self._plan_for_slow_links()}
            case programs.DELEGATE:
                return {"delegated_links": (0,)}
            case programs.REORDER:
                return {"avoided_links": ((1, 2),)}
            case programs.MULTIPATH:
                return {"multipath": True}
            case programs.RECONNECT:
                request = Reconnection(number=generation, candidates=1, budget_ms=MAX_BUDGET_MS)
                return {"reconnect": request}
            case programs.PROBE:
                return {"probe": ProbeRequest(time=generation, links=True)}
            case programs.REBALANCE:
                return {"slow_ranks": ((self._dice.randrange(ranks), 3.0),)}
            case programs.REDUCE:
                reduction = Reduction(
                    mode="aggregator",
                    aggregators=(self._aggregator,),
                    ticket=ticket(ranks),
                    stall_ms=self._patience_s * 1000,
                    trial_every=self._dice.choice([0, 4]),
                )
                return {"reduction": reduction}
        return {}

    def _plan_for_slow_links(self):
        program = self._program
        chunks = len(program.placement) // program.mesh.pipeline
        caps = [MICROBATCHES * chunks] * program.mesh.pipeline
        shape = Problem.even(MICROBATCHES, caps, program.placement)
        delays = tuple(self._dice.uniform(2, 9) for _ in shape.link_delay_ms)
        weight_ms = 1.0 if program.schedule == "ZBVZeroBubble" else 0.0
        slow = replace(shape, weight_ms=(weight_ms,) * shape.stages, link_delay_ms=delays)
        return plan(slow, effort=0.01)

    def _answer(self, directive, remedies):
        """Once all ranks have answered: the reason for a refusal, or else an empty text."""
        if CHECKPOINT in remedies:
            answers = [_checkpoint_answer(beats, directive) for beats in self.heartbeats]
        else:
            answers = [_directive_answer(steps, directive) for steps in self.steps]
        return None if None in answers else max(answers)


def _checkpoint_answer(heartbeats, directive):
    for heartbeat in reversed(heartbeats):
        if (answer := heartbeat["checkpoint"]) and answer["request"] == directive.remediation:
            return answer["error"]
    return None


def _directive_answer(steps, directive):
    for step in reversed(steps):
        state = step["directive"]
        if state["generation"] == directive.generation:
            return ""
        if state["refusal"] and state["refusal"]["remediation"] == directive.remediation:
            return state["refusal"]["reason"] or "no reason"
    return None


class _Records(list):
    """The whole lines of a file that is still being written."""

    def __init__(self, path):
        self._path, self._offset = path, 0

    def read_on(self):
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(lines + newline)
        self.extend(map(json.loads, lines.splitlines()))
