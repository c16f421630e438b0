"""Operator to process: the complete desired state of one attempt of one job."""

import contextlib
import json
from dataclasses import asdict, dataclass
from ipaddress import IPv4Address
from typing import Any, Literal, TypeVar

from paceline.wire.batch_plan import SlowRanks
from paceline.wire.reconnect import Reconnection
from paceline.wire.records import (
    MAX_AVOIDED_LINKS,
    MAX_COUNT,
    MAX_TEXT_LENGTH,
    DirectiveState,
    InForce,
)

VERSION = 1
MAX_DIRECTIVE_BYTES = 128 * 1024
MAX_AGGREGATORS = 32
MAX_GROUPS = 256
MAX_SEATS = 256
MAX_SHARE = 100
MAX_SLOW_RANKS, MAX_SLOWNESS = 64, 100

INSTRUCTIONS = (
    "avoided_links",
    "delegated_links",
    "multipath",
    "pipeline_order",
    "probe",
    "reconnect",
    "reduction",
    "slow_ranks",
)
"""The fields that ask something of the ranks."""

CAPABILITIES = (*INSTRUCTIONS, "groups", "remediations")
"""The fields that today's ranks report to understand. Ranks refuse a directive with any other."""

STEPS_BEFORE_TRIAL = 6
_TRIAL_STEPS = 2
TIMED_STEPS = 8

T = TypeVar("T")


class DirectiveError(ValueError):
    """A directive that must not be followed. The message says why."""


@dataclass(frozen=True)
class Endpoint:
    address: str
    port: int
    share: int = 1
    """Its part of the messages, against the others'."""


@dataclass(frozen=True, kw_only=True)
class Reduction:
    mode: Literal["aggregator", "collnet"]
    aggregators: tuple[Endpoint, ...] = ()
    ticket: str = ""
    stall_ms: int = 5000
    """How long the aggregators may keep a bucket waiting for its next sum."""
    trial_every: int = 30
    """Two steps in this many run on the ring, to show what it would give now. 0 for none."""

    def tries_ring(self, steps_since_switch: int) -> bool:
        due = steps_since_switch - STEPS_BEFORE_TRIAL
        return self.trial_every > 0 and due >= 0 and due % self.trial_every < _TRIAL_STEPS


@dataclass(frozen=True, kw_only=True)
class ProbeRequest:
    time: int
    """When it was due, in Unix seconds. Ranks answer each time once."""
    links: bool = False
    """Measure the links that the process groups use between nodes."""
    groups: tuple[str, ...] = ()
    """The names of those to measure. If there are none, all that the job's steps use."""
    buckets: bool = False
    """Time DDP's buckets for `TIMED_STEPS`."""


@dataclass(frozen=True, kw_only=True)
class Directive:
    job_uid: str
    attempt: int
    generation: int
    """Rises with every change. Only the latest directive is sure to arrive, so it may skip."""
    pipeline_order: tuple[str, ...] | None = None
    """Each rank's operations. None returns the job to its own plan."""
    delegated_links: tuple[int, ...] = ()
    """The global ranks whose links to the next stage go through host memory and CPU threads."""
    reduction: Reduction | None = None
    """Where gradients are summed. None returns the job to the ring."""
    remediation: str = ""
    """The Remediation that asks for the change. A refusal repeats it."""
    remediations: tuple[tuple[str, str], ...] = ()
    """Each instruction's name, with its Remediation. One that is left out is `remediation`'s."""
    slow_ranks: SlowRanks = ()
    """Those that give some of their samples to the others."""
    avoided_links: tuple[tuple[int, int], ...] = ()
    """Pairs of ranks whose nodes are not to be neighbours in the ring of any of `groups`."""
    multipath: bool = False
    """Whether the collectives of `groups` are sprayed over many connections."""
    reconnect: Reconnection | None = None
    groups: tuple[str, ...] = ()
    """The names of the process groups to reroute. If there are none, all that the steps use."""
    probe: ProbeRequest | None = None

    def in_force_from(self, step: int, before: DirectiveState) -> DirectiveState:
        """The state of ranks that switch to this directive at `step`, from the state `before`."""
        began = {(old.instruction, old.remediation): old for old in before.instructions or ()}
        instructions = tuple(
            began.get((name, remediation), InForce(name, remediation, step))
            for name, remediation in self.lasting_instructions().items()
        )
        return DirectiveState(
            generation=self.generation,
            since_step=step,
            remediation=self.remediation,
            instructions=instructions,
        )

    def lasting_instructions(self) -> dict[str, str]:
        """The Remediation behind each instruction that is given. A probe is done once, and ends."""
        remediations = dict(self.remediations)
        return {
            name: remediations.get(name, self.remediation)
            for name in INSTRUCTIONS
            if name != "probe" and getattr(self, name)
        }

    def check_asks_only(self, *known: str) -> None:
        if others := [name for name in INSTRUCTIONS if getattr(self, name) and name not in known]:
            raise DirectiveError(f"unfit: this job has no use for {others[0]}")

    def encode(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str | bytes) -> "Directive":
        if len(text) > MAX_DIRECTIVE_BYTES:
            raise DirectiveError(f"malformed: longer than {MAX_DIRECTIVE_BYTES} bytes")
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DirectiveError(f"malformed: not JSON ({error})") from None
        if not isinstance(fields, dict):
            raise DirectiveError("malformed: not a JSON object")
        if (version := _field(fields, "version", int)) != VERSION:
            raise DirectiveError(f"malformed: version {version}, and only {VERSION} is known")
        known = {"version", *cls.__dataclass_fields__}
        if unknown := [name for name, value in fields.items() if value and name not in known]:
            raise DirectiveError(f"malformed: the instruction {unknown[0][:40]!a} is unknown")

        order = None
        if fields.get("pipeline_order") is not None:
            order = tuple(_field(fields, "pipeline_order", list))
            if not all(isinstance(stage, str) for stage in order):
                raise DirectiveError("malformed: pipeline_order must hold one string a stage")
        links = tuple(
            _field(fields, "delegated_links", list) if "delegated_links" in fields else ()
        )
        if not all(type(rank) is int and 0 <= rank < MAX_COUNT for rank in links):
            raise DirectiveError("malformed: delegated_links must hold ranks")
        return cls(
            job_uid=_field(fields, "job_uid", str),
            attempt=_field(fields, "attempt", int),
            generation=_field(fields, "generation", int),
            pipeline_order=order,
            delegated_links=links,
            reduction=_reduction(_field(fields, "reduction", dict))
            if fields.get("reduction") is not None
            else None,
            remediation=_field(fields, "remediation", str) if "remediation" in fields else "",
            remediations=_remediations(fields.get("remediations", [])),
            slow_ranks=_slow_ranks(fields.get("slow_ranks", [])),
            avoided_links=_avoided_links(fields.get("avoided_links", [])),
            multipath=_field(fields, "multipath", bool) if "multipath" in fields else False,
            reconnect=_reconnection(_field(fields, "reconnect", dict))
            if fields.get("reconnect") is not None
            else None,
            groups=_groups(fields.get("groups", [])),
            probe=_probe(_field(fields, "probe", dict))
            if fields.get("probe") is not None
            else None,
        )


def _remediations(pairs: object) -> tuple[tuple[str, str], ...]:
    def checked(pair: object) -> tuple[str, str]:
        match pair:
            case [str(instruction), remediation] if instruction in INSTRUCTIONS:
                return instruction, _field({"remediations": remediation}, "remediations", str)
        raise DirectiveError("malformed: remediations must hold instructions, each with a name")

    if not isinstance(pairs, list) or len(pairs) > len(INSTRUCTIONS):
        raise DirectiveError("malformed: remediations must be a list, with one an instruction")
    return tuple(map(checked, pairs))


def _avoided_links(pairs: object) -> tuple[tuple[int, int], ...]:
    def checked(pair: object) -> tuple[int, int]:
        match pair:
            case [int(a), int(b)] if 0 <= min(a, b) <= max(a, b) < MAX_COUNT:
                return a, b
        raise DirectiveError("malformed: avoided_links must hold pairs of ranks")

    if not isinstance(pairs, list) or len(pairs) > MAX_AVOIDED_LINKS:
        raise DirectiveError(
            f"malformed: avoided_links must be a list of at most {MAX_AVOIDED_LINKS}"
        )
    return tuple(map(checked, pairs))


def _probe(fields: dict[str, Any]) -> ProbeRequest:
    links, buckets = (_field(fields, name, bool) for name in ("links", "buckets"))
    groups = _groups(fields.get("groups", []))
    return ProbeRequest(
        time=_field(fields, "time", int), links=links, groups=groups, buckets=buckets
    )


def _groups(names: object) -> tuple[str, ...]:
    if not isinstance(names, list) or len(names) > MAX_GROUPS:
        raise DirectiveError(f"malformed: groups must be a list of at most {MAX_GROUPS}")
    if not all(isinstance(name, str) and len(name) <= MAX_TEXT_LENGTH for name in names):
        raise DirectiveError("malformed: groups must hold the names of process groups")
    return tuple(names)


def _reconnection(fields: dict[str, Any]) -> Reconnection:
    names = "number", "candidates", "budget_ms", "healthy_percent"
    numbers = {name: _field(fields, name, int) for name in names}
    groups = _groups(fields.get("groups", []))
    try:
        return Reconnection(groups=groups, **numbers)
    except ValueError as error:
        raise DirectiveError(f"malformed: {error}") from None


def _slow_ranks(pairs: object) -> SlowRanks:
    def checked(pair: object) -> tuple[int, float]:
        match pair:
            case [int(rank), int(factor) | float(factor)] if (
                rank >= 0 and 1 < factor <= MAX_SLOWNESS
            ):
                return rank, float(factor)
        raise DirectiveError("malformed: slow_ranks must hold ranks, each with a factor above 1")

    if not isinstance(pairs, list) or len(pairs) > MAX_SLOW_RANKS:
        raise DirectiveError(f"malformed: slow_ranks must be a list of at most {MAX_SLOW_RANKS}")
    return tuple(map(checked, pairs))


def _reduction(fields: dict[str, Any]) -> Reduction:
    mode, aggregators = fields.get("mode"), _field(fields, "aggregators", list)
    if mode not in ("aggregator", "collnet"):
        raise DirectiveError("malformed: mode must be aggregator or collnet")
    if mode == "aggregator" and not 1 <= len(aggregators) <= MAX_AGGREGATORS:
        raise DirectiveError(f"malformed: there must be from 1 to {MAX_AGGREGATORS} aggregators")
    return Reduction(
        mode=mode,
        aggregators=tuple(map(_endpoint, aggregators)),
        ticket=_field(fields, "ticket", str),
        stall_ms=_field(fields, "stall_ms", int),
        trial_every=_field(fields, "trial_every", int),
    )


def _endpoint(fields: object) -> Endpoint:
    match fields:
        case {"address": str(address), "port": int(port), "share": int(share)} if (
            0 < port < 2**16 and 0 < share <= MAX_SHARE
        ):
            # No names: a resolver that hangs would hold up the job.
            with contextlib.suppress(ValueError):
                return Endpoint(str(IPv4Address(address)), port, share)
    raise DirectiveError("malformed: an aggregator needs an IPv4 address, a port and a share")


def _field(fields: dict[str, Any], name: str, kind: type[T]) -> T:
    value = fields.get(name)
    if type(value) is not kind:
        raise DirectiveError(f"malformed: {name} must be of type {kind.__name__}")
    # Records repeat these values, so they must fit in one.
    if isinstance(value, int) and not 0 <= value < MAX_COUNT:
        raise DirectiveError(f"malformed: {name} is out of range")
    if isinstance(value, str) and (len(value) > MAX_TEXT_LENGTH or not value.isascii()):
        raise DirectiveError(f"malformed: {name} must be ASCII, of at most {MAX_TEXT_LENGTH} bytes")
    return value
