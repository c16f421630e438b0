"""What each remedy takes of a rank, and for how long it holds the job, as the job grows."""

import argparse
import ctypes
import gc
import math
import multiprocessing
import os
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

from torch._C._distributed_c10d import HashStore, Store, TCPStore

from paceline.wire.batch_plan import form_teams, team_of
from paceline.wire.ring_order import ring_order
from paceline_torch._c10d import ring_neighbours
from paceline_torch._plugins.batches.exchange import peers_of
from paceline_torch._plugins.routes.reduction.groups import peers_of_leader
from results import publish
from size_meter import Share
from size_ranks import (
    RANKS_A_NODE,
    REBALANCE,
    RECONNECT,
    REDUCE,
    REMEDIES,
    REORDER,
    SLOW_RANKS,
    run_job,
    served_store,
)
from size_simulation import Outcome, Script, simulate

_TIMED_REQUESTS, _TIMED_CLIENTS = 20_000, 16
_PR_FUTEX_HASH, _SET_SLOTS, _FUTEX_SLOTS = 78, 1, 2**14


class Row(NamedTuple):
    """The counts are those of the rank that has the most."""

    remedy: str
    ranks: int
    is_simulated: bool
    sockets: int
    share: Share
    stall_s: float
    keys_left: int


def measure(remedy: str, ranks: int) -> tuple[Row, Script]:
    job = run_job(remedy, ranks)
    sockets = max(rank.sockets for rank in job.ranks)
    share = Share.greatest([Share.of(rank.log) for rank in job.ranks])
    busiest = max(job.ranks, key=lambda rank: Share.of(rank.log).requests)
    row = Row(remedy, ranks, False, sockets, share, job.stall_s, job.keys_left)
    return row, Script.of(busiest.log)


def most_gloo_peers(remedy: str, ranks: int) -> int:
    """How many ranks the remedy's own code would connect one rank to, over gloo."""
    everyone = range(ranks)
    if remedy in (REORDER, RECONNECT):
        nodes = ring_order(range(ranks // RANKS_A_NODE), [(0, 1)]) or ()
        order = [node * RANKS_A_NODE + local for node in nodes for local in range(RANKS_A_NODE)]
        return max((len(ring_neighbours(order, rank)) for rank in order), default=0)
    if remedy == REDUCE:
        leaders = everyone[::RANKS_A_NODE]
        return max(len(peers_of_leader(leaders, rank)) for rank in leaders)
    if remedy == REBALANCE:
        teams = form_teams(ranks, SLOW_RANKS)
        return max(len(peers_of(rank, ranks, team_of(rank, teams))) for rank in everyone)
    return 0


def service_time_s() -> float:
    """The processor time that a real TCPStore's server takes for one request."""
    with served_store(lambda _: time.process_time()) as (port, ask):
        clients = [TCPStore("127.0.0.1", port) for _ in range(_TIMED_CLIENTS)]
        before_s = ask()
        for number in range(_TIMED_REQUESTS):
            clients[number % _TIMED_CLIENTS].add("paceline/a/key/of/the/usual/length/votes", 1)
        return float(ask() - before_s) / _TIMED_REQUESTS


def _simulate_alone(script: Script, ranks: int, service_s: float) -> Outcome:
    """It has a process to itself."""
    gc.disable()
    # Newer kernels give a process 16 slots for waiting threads, and search one at each wake-up.
    ctypes.CDLL(None).prctl(_PR_FUTEX_HASH, _SET_SLOTS, _FUTEX_SLOTS, 0, 0)
    store: Store = HashStore()  # it gives the same figures in half the time
    if script == Script():
        store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    return simulate(script, ranks, store, service_s)


def _keep_to_one_core(cores: "multiprocessing.SimpleQueue[int]") -> None:
    """Only one simulated thread runs at a time, and waking another core would slow each turn."""
    os.sched_setaffinity(0, {cores.get()})


def simulate_all(scripts: Sequence[Script], ranks: int, service_s: float) -> dict[Script, Outcome]:
    context = multiprocessing.get_context("fork")
    cores = context.SimpleQueue()
    own_cores = sorted(os.sched_getaffinity(0))[: len(scripts)]
    for core in own_cores:
        cores.put(core)
    with ProcessPoolExecutor(len(own_cores), context, _keep_to_one_core, (cores,)) as workers:
        run = partial(_simulate_alone, ranks=ranks, service_s=service_s)
        return dict(zip(scripts, workers.map(run, scripts), strict=True))


def figures_of(rows: Sequence[Row]) -> dict[str, float]:
    figures: dict[str, float] = {}
    for row in rows:
        own = {"sockets": row.sockets, **row.share._asdict(), "stall_s": round(row.stall_s, 3)}
        figures |= {f"{name}_{row.remedy}_{row.ranks}": value for name, value in own.items()}
    figures["most_keys_left"] = max(row.keys_left for row in rows)
    return figures


def cells_of(row: Row) -> list[str]:
    return [
        row.remedy,
        f"{row.ranks:,}, simulated" if row.is_simulated else str(row.ranks),
        *map(str, (row.sockets, row.share.requests, row.share.polls)),
        str(math.ceil(row.share.size_bytes / 1000)),
        f"{row.stall_s:.2f}",
        str(row.keys_left),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[16, 64], help="multiples of 4")
    parser.add_argument("--simulated", type=int, default=4096)
    parser.add_argument("--remedies", nargs="+", choices=REMEDIES, default=REMEDIES)
    options = parser.parse_args()
    *smaller, largest = sorted(options.ranks)

    rows = [measure(remedy, ranks)[0] for remedy in options.remedies for ranks in smaller]
    measured = [measure(remedy, largest) for remedy in options.remedies]
    service_s = service_time_s()
    scripts = list(dict.fromkeys(script for _, script in measured))
    outcomes = simulate_all(scripts, options.simulated, service_s)
    for real, script in measured:
        remedy, (share, stall_s, _, keys_left) = real.remedy, outcomes[script]
        more_peers = most_gloo_peers(remedy, options.simulated) - most_gloo_peers(remedy, largest)
        sockets = real.sockets + more_peers
        rows += real, Row(remedy, options.simulated, True, sockets, share, stall_s, keys_left)
    rows.sort(key=lambda row: (REMEDIES.index(row.remedy), row.ranks))

    figures = figures_of(rows)
    figures["store_us_a_request"] = round(1e6 * service_s, 1)
    figures["longest_simulated_delay_s"] = round(max(o.delay_s for o in outcomes.values()), 1)
    heading = ["Remedy", "Ranks", "Sockets", "Requests", "Polls", "kB", "Stall, s", "Keys left"]
    title = (
        f"The most that one rank takes. The store serves a request in {1e6 * service_s:.0f} µs. "
        "A simulated stall leaves out the remedy's own traffic."
    )
    publish("size", figures, title, [heading, *map(cells_of, rows)])


if __name__ == "__main__":
    main()
