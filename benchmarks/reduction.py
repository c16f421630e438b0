"""An all-reduce of 4 MiB, and DDP steps with as many gradients: on the ring, and in the network."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from reduction_rank import AgentConfig, Arm
from results import publish
from star import INTERFACE, SWITCH, Star, star

RANKS, MORE_RANKS, PODS = 4, 8, 4
MEGABITS, OTHER_MEGABITS = 200, (100, 500, 1000, 2000, 5000, None)
ROUNDS, MANY_ROUNDS, TURNS = 15, 60, 3


def measure(
    network: Star,
    arms: dict[str, Arm],
    megabits: int | None = MEGABITS,
    *,
    ranks: int = RANKS,
    whole_steps: bool = False,
) -> dict[str, float]:
    """Each arm's median time in ms, one after the other."""
    if whole_steps and len(arms) > 1:  # Paceline follows a process with all of its models
        each = (measure(network, dict([arm]), megabits, whole_steps=True) for arm in arms.items())
        return {name: value for times in each for name, value in times.items()}
    network.cap(megabits)
    rounds = ROUNDS if megabits and megabits < 1000 else MANY_ROUNDS
    orders = AgentConfig(arms, whole_steps, rounds, str(network.site.folder))
    command = sys.executable, Path(__file__).with_name("reduction_rank.py"), orders.encode()
    shared = os.environ | {
        "MASTER_ADDR": network.address(network.hosts[0]),
        "MASTER_PORT": "29500",
        "WORLD_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": INTERFACE,
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    processes = [
        subprocess.Popen(
            [*network.site.inside(host), *command],
            env=shared | {"RANK": str(rank), "GROUP_RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank, host in enumerate(network.hosts[:ranks])
    ]
    try:
        return dict(json.loads(processes[0].communicate(timeout=600)[0].splitlines()[-1]))
    finally:
        for process in processes:
            process.kill()
            process.wait()


class Table:
    def __init__(self) -> None:
        self.figures: dict[str, float] = {}
        self.rows = [["Setting", "Way", "ms", "Ring, ms", "Speed-up"]]

    def add(self, setting: str, suffix: str, times: dict[str, float], **ways: str) -> None:
        for arm, way in ways.items():
            speedup = times["ring"] / times[arm]
            self.figures[f"{'' if arm == 'fixed32' else f'{arm}_'}speedup{suffix}"] = speedup
            row = f"{times[arm]:.1f}", f"{times['ring']:.1f}", f"{speedup:.2f}"
            self.rows.append([setting, way, *row])
            setting = ""


def _compare_idle(network: Star, table: Table) -> None:
    """The difference is small, so the arms take turns."""
    arms = {"ring": Arm("ring"), "idle": Arm("watched")}
    turns = {f"{name}{turn}": arm for turn in range(TURNS) for name, arm in arms.items()}
    each = measure(network, turns, None, whole_steps=True)
    times = {name: median(each[f"{name}{turn}"] for turn in range(TURNS)) for name in arms}
    table.add("DDP step, no cap", "_at_no_cap", times, idle="with Paceline, on the ring")


def main() -> None:
    table, ring = Table(), Arm("ring")
    ways = {"fixed32": "32 bits", "fixed16": "16 bits", "fp16": "torch's fp16 hook"}
    with star(MORE_RANKS) as network:
        inside = (network.start_aggregator(SWITCH),)
        pods = tuple(map(network.start_aggregator, network.hosts[-PODS:]))
        pair = {"ring": ring, "fixed32": Arm("aggregator", 32, inside)}
        arms = pair | {"fixed16": Arm("aggregator", 16, inside), "fp16": Arm("fp16")}

        table.add("All-reduce", "_vs_ring", measure(network, arms), **ways)
        table.add("DDP step", "_of_a_step", measure(network, arms, whole_steps=True), **ways)
        eight = measure(network, pair, ranks=MORE_RANKS)
        table.add("Eight ranks", "_with_8_ranks", eight, fixed32=ways["fixed32"])

        counts = {f"pods_{count}": count for count in range(1, PODS + 1)}
        by_pods = {name: Arm("aggregator", 32, pods[:count]) for name, count in counts.items()}
        labels = {name: f"{count} behind such links" for name, count in counts.items()}
        table.add("Aggregator pods", "", measure(network, {"ring": ring} | by_pods), **labels)

        for megabits in OTHER_MEGABITS:
            times, rate = measure(network, pair, megabits), megabits or "no_cap"
            setting = f"{megabits} Mbit/s" if megabits else "No cap"
            table.add(setting, f"_at_{rate}", times, fixed32=ways["fixed32"])
        table.figures["aggregator_gbps_a_core"] = times["fixed32_gbps_a_core"]

        _compare_idle(network, table)

    core = table.figures["aggregator_gbps_a_core"]
    title = f"{RANKS} ranks at {MEGABITS} Mbit/s, unless said. A core sums {core:.1f} Gbit/s."
    publish("reduction", table.figures, title, table.rows)


if __name__ == "__main__":
    main()
