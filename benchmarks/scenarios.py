"""Draws simulated jobs, each from its seed alone."""

import random
from dataclasses import dataclass, replace

import numpy as np

from simulated_logs import Logging, SimulatedLogs, host_name
from simulator import (
    MIB,
    Await,
    Collective,
    Compute,
    Habits,
    Handover,
    Layout,
    Phase,
    Simulation,
    Trouble,
)

HEALTHY_STEPS, _DEEP_HEALTHY_STEPS = 2000, 60
_FAULTY_STEPS, _FAULTY_MS = 24, 6000
"""A fault lasts for both. Plain logs tell the time only once a second."""
_FAULTY_FROM_START_MS = 65_000
"""Ranks are compared with one another only once their steps are sure, which can take a minute."""


@dataclass(frozen=True)
class Culprit:
    kind: str
    hosts: tuple[str, ...]


@dataclass(frozen=True)
class Scenario:
    description: str
    logs: SimulatedLogs
    steps: int
    step_ms: float
    operations_a_step: int
    onset: int
    culprits: tuple[Culprit, ...]


def draw(seed: int) -> Scenario:
    """Every third job is healthy."""
    dice = random.Random(seed)
    healthy = seed % 3 == 0
    style, layout = _layout(dice, healthy)
    habits = _habits(dice, layout, healthy)
    logging = Logging(verbose=dice.random() < 0.6, ring=_ring(dice, layout))

    onset = 0 if dice.random() < 0.1 else dice.randint(habits.warm_up_steps + 12, 60)
    long = _DEEP_HEALTHY_STEPS if style == "deep" else HEALTHY_STEPS
    faulty_ms = _FAULTY_MS if onset else _FAULTY_FROM_START_MS
    steps = long if healthy else onset + max(_FAULTY_STEPS, round(faulty_ms / _compute_ms(layout)))
    count = 0 if healthy else 2 if dice.random() < 0.1 else 1
    kinds = dice.sample(["rank", "link", dice.choice(["rank", "host", "link"])], count)
    troubles = [_trouble(dice, layout, habits, kind, range(onset, steps)) for kind in kinds]

    simulation = Simulation(layout, habits, troubles, steps, seed)
    culprits = tuple(
        Culprit("Network", tuple(map(host_name, trouble.link)))
        if trouble.link
        else Culprit("Compute", (host_name(simulation.hosts[trouble.slow_ranks[0]]),))
        for trouble in troubles
    )
    step_ms = float(np.median(np.diff(simulation.step_ends)))
    return Scenario(
        description=f"{style} {layout.ranks} ranks, {layout.ranks_per_host} a host, "
        f"{step_ms:.0f} ms, {logging}, {habits}, {troubles}",
        logs=SimulatedLogs(simulation, logging, seed),
        steps=steps,
        step_ms=step_ms,
        operations_a_step=sum(isinstance(phase, Collective | Handover) for phase in layout.step),
        onset=onset,
        culprits=culprits,
    )


def _compute_ms(layout: Layout) -> float:
    return sum(phase.ms for phase in layout.step if isinstance(phase, Compute))


def _ring(dice: random.Random, layout: Layout) -> int | None:
    """In a tenth of the jobs, too small for what a second brings."""
    a_second = (
        1000 / _compute_ms(layout) * sum(isinstance(phase, Collective) for phase in layout.step)
    )
    return max(8, round(a_second / 3)) if dice.random() < 0.1 else None


def _layout(dice: random.Random, healthy: bool) -> tuple[str, Layout]:
    """Long or deep jobs are small, so that the benchmark ends in minutes."""
    style = dice.choice(["ddp", "fsdp", "tp+dp", "tp+pp+dp", "experts"] * 4 + ["deep"])
    sizes = [8, 8, 16] if healthy or style == "deep" else [*[8, 16, 32] * 8, 64, 64, 64, 128, 256]
    ranks = dice.choice(sizes)
    per_host = dice.choice([n for n in (1, 2, 4, 8) if 4 <= ranks // n <= 64])
    tp = max(2, per_host) if style.startswith("tp") or style == "deep" else 1
    pp = dice.choice([n for n in (2, 4) if ranks >= 2 * tp * n]) if "pp" in style else 1
    dp, scale = ranks // tp // pp, dice.choice([1, 2, 5, 20])

    def among(axis: str, operation: str, mib: float, overlapped: bool = False) -> Collective:
        shards = 1 if operation == "AllReduce" else {"tp": tp, "dp": dp, "world": ranks}[axis]
        return Collective(axis, operation, int(mib * scale * MIB / shards), overlapped)

    def work(ms: float) -> Compute:
        return Compute(ms * scale)

    step: list[Phase]
    if style == "ddp":
        step = [work(20)]
        for mib in 1, 4, 4.2, 4, 4.2, 10:
            step += [work(6), among("dp", "AllReduce", mib, overlapped=True)]
        step += [Await(), work(3)]
    elif style == "fsdp":
        layer: list[Phase] = [among("dp", "AllGather", 4, overlapped=True), work(8), Await()]
        back: list[Phase] = [work(12), among("dp", "ReduceScatter", 8, overlapped=True)]
        step = [among("dp", "AllGather", 12), *layer * 3, *back * 3, work(2)]
        step += [among("dp", "ReduceScatter", 24, overlapped=True), Await(), work(2)]
    elif style == "experts":
        routed = among("dp", "AlltoAll", 4)
        step = [work(6), routed, Compute(6 * scale, imbalance=0.1), routed] * 3
        step += [among("world", "AllReduce", 24)]
    elif style == "deep":
        step = [Compute(1), Collective("tp", "AllReduce", MIB)] * 2048
        step += [
            Collective("dp", "ReduceScatter", 64 * MIB),
            Collective("dp", "AllGather", 32 * MIB),
        ]
    else:
        step = [work(10), among("tp", "AllReduce", 2)] * 3
        if pp > 1:
            step += [Handover(2 * scale * MIB, 2 * scale, backward) for backward in (False, True)]
        step += [among("dp", "ReduceScatter", 16), work(2), among("dp", "AllGather", 8)]
        step += [among("world", "AllReduce", 0.06), among("world", "AllReduce", 2)]
    return style, Layout(tp=tp, dp=dp, pp=pp, ranks_per_host=per_host, step=tuple(step))


def _habits(dice: random.Random, layout: Layout, healthy: bool) -> Habits:
    def sometimes() -> bool:
        return dice.random() < (0.6 if healthy else 0.2)

    weights = tuple(dice.uniform(0.8, 1.3) for _ in range(layout.pp))
    return Habits(
        warm_up_steps=dice.randint(3, 15) if sometimes() else 1,
        sequence_spread=dice.uniform(0.03, 0.15) if sometimes() else 0.01,
        collections=0.1 * sometimes(),
        growth=dice.uniform(0.1, 0.5) * sometimes() * healthy,
        stage_weights=weights if layout.pp > 1 and sometimes() else (),
        checkpoint_every=dice.randint(40, 200) if sometimes() else 0,
        evaluate_every=dice.randint(100, 250) if sometimes() else 0,
    )


def _trouble(
    dice: random.Random, layout: Layout, habits: Habits, kind: str, steps: range
) -> Trouble:
    """At any position, and tuned to a cost of 15% to 100%, with half of them under 25%."""
    if kind == "link":
        hosts = np.arange(layout.ranks) // layout.ranks_per_host
        rings = [layout.groups(axis) for axis in ("dp", "world")]
        edges = {
            e for ring in rings for e in zip(ring.flat, np.roll(ring, -1, 1).flat, strict=True)
        }
        edges |= {(rank, rank + layout.dp * layout.tp) for rank in layout.grid[:-1].flat}
        links = sorted({(int(hosts[a]), int(hosts[b])) for a, b in edges if hosts[a] != hosts[b]})
        trouble = Trouble(steps=steps, link=dice.choice(links), adds_latency=dice.random() < 0.25)
    else:
        size = layout.ranks_per_host if kind == "host" else 1
        first = dice.randrange(0, layout.ranks, size)
        slow = tuple(range(first, first + size))
        trouble = Trouble(steps=steps, slow_ranks=slow, host_side=dice.random() < 0.5)

    quiet = replace(habits, warm_up_steps=1, checkpoint_every=0, evaluate_every=0, collections=0)

    def step_ms(strength: float) -> float:
        always = replace(trouble, steps=range(99), strength=strength)
        length = 3 if len(layout.step) > 1000 else 12
        return float(np.diff(Simulation(layout, quiet, [always], length, 0).step_ends)[1:].mean())

    cost = dice.uniform(0.15, 0.25) if dice.random() < 0.5 else dice.uniform(0.25, 1)
    wanted_ms, low, high = step_ms(0) * (1 + cost), 0.01, 1000.0
    for _ in range(12):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if step_ms(middle) < wanted_ms else (low, middle)
    return replace(trouble, strength=high)
