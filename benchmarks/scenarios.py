"""Draws simulated jobs, each from its seed alone."""

import random
from dataclasses import dataclass, replace

import numpy as np

from simulated_logs import Logging, SimulatedLogs, host_name
from simulator import MIB, Collective, Compute, Habits, Handover, Layout, Phase, Simulation, Trouble

HEALTHY_STEPS = 1000
_FAULTY_STEPS = 24


@dataclass(frozen=True)
class Culprit:
    kind: str
    hosts: tuple[str, ...]


@dataclass(frozen=True)
class Scenario:
    description: str
    logs: SimulatedLogs
    steps: int
    onset: int
    culprits: tuple[Culprit, ...]


def draw(seed: int) -> Scenario:
    """Every third job is healthy."""
    dice = random.Random(seed)
    style, layout = _layout(dice)
    healthy = seed % 3 == 0
    habits = _habits(dice, layout, awkwardness=0.6 if healthy else 0.2)
    logging = Logging(verbose=dice.random() < 0.25)

    onset = 0 if dice.random() < 0.1 else dice.randint(habits.warm_up_steps + 12, 60)
    steps = HEALTHY_STEPS if healthy else onset + _FAULTY_STEPS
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
    description = (
        f"{style} {layout.ranks} ranks, {layout.ranks_per_host} a host, "
        f"{np.median(np.diff(simulation.step_ends)):.0f} ms, {logging}, {habits}, {troubles}"
    )
    return Scenario(description, SimulatedLogs(simulation, logging, seed), steps, onset, culprits)


def _layout(dice: random.Random) -> tuple[str, Layout]:
    ranks = dice.choice([8, 8, 16, 16, 32, 32, 64, 64, 128, 256, 512])
    per_host = dice.choice([n for n in (1, 2, 4, 8) if 4 <= ranks // n <= 64])
    style = dice.choice(["ddp", "fsdp", "tp+dp", "tp+pp+dp"])
    tp = max(2, per_host) if style.startswith("tp") else 1
    pp = dice.choice([n for n in (2, 4) if ranks >= 2 * tp * n]) if "pp" in style else 1
    dp, scale = ranks // tp // pp, dice.choice([1, 2, 5, 20])

    def among(axis: str, operation: str, mib: float) -> Collective:
        shards = 1 if operation == "AllReduce" else {"tp": tp, "dp": dp, "world": ranks}[axis]
        return Collective(axis, operation, int(mib * scale * MIB / shards))

    def work(ms: float) -> Compute:
        return Compute(ms * scale)

    step: list[Phase]
    if style == "ddp":
        step = [work(30), among("dp", "AllReduce", 1), work(5), among("dp", "AllReduce", 10)]
        step += [work(5), among("dp", "AllReduce", 4), work(3)]
    elif style == "fsdp":
        layer: list[Phase] = [among("dp", "AllGather", 4), work(8)]
        back: list[Phase] = [work(12), among("dp", "ReduceScatter", 8)]
        step = [among("dp", "AllGather", 12), work(4), *layer * 2, *back * 2]
    else:
        step = [work(10), among("tp", "AllReduce", 2)] * 3
        if pp > 1:
            step += [Handover(2 * scale * MIB, 2 * scale, backward) for backward in (False, True)]
        step += [among("dp", "ReduceScatter", 16), work(2), among("dp", "AllGather", 8)]
        step += [among("world", "AllReduce", 0.06), among("world", "AllReduce", 2)]
    return style, Layout(tp=tp, dp=dp, pp=pp, ranks_per_host=per_host, step=tuple(step))


def _habits(dice: random.Random, layout: Layout, awkwardness: float) -> Habits:
    def sometimes() -> bool:
        return dice.random() < awkwardness

    weights = tuple(dice.uniform(0.8, 1.3) for _ in range(layout.pp))
    return Habits(
        warm_up_steps=dice.randint(3, 15) if sometimes() else 1,
        sequence_spread=dice.uniform(0.03, 0.15) if sometimes() else 0.01,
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

    quiet = replace(habits, warm_up_steps=1, checkpoint_every=0, evaluate_every=0)

    def step_ms(strength: float) -> float:
        always = replace(trouble, steps=range(99), strength=strength)
        return float(np.diff(Simulation(layout, quiet, [always], 12, 0).step_ends)[1:].mean())

    cost = dice.uniform(0.15, 0.25) if dice.random() < 0.5 else dice.uniform(0.25, 1)
    wanted_ms, low, high = step_ms(0) * (1 + cost), 0.01, 1000.0
    for _ in range(12):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if step_ms(middle) < wanted_ms else (low, middle)
    return replace(trouble, strength=high)
