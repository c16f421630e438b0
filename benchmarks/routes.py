"""Unmodified jobs of each framework on a bad network, through the operator on the lab."""

import argparse
import json
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial

from paceline.api.policy import RemedyName
from results import FOLDER, publish
from route_faults import slow_pair, slow_spine, slow_uplink
from route_jobs import DDP, FSDP1, FSDP2, HOOKED_DDP, MEGATRON, ZERO, Lab, running_lab
from route_trials import Figures, Repair, healthy_overhead, nothing_to_gain, slow_from_start
from streams import measure_streams

_PARTS_FOLDER = FOLDER / "routes"
_RING = RemedyName.REORDER_RING
_RECONNECT = RemedyName.RECONNECT
_MULTIPATH = RemedyName.MULTIPATH

_FAULTS: dict[str, Callable[[Lab, range], Figures]] = {
    "fsdp1": Repair("ring_{}_fsdp1", FSDP1, slow_pair, _RING),
    "zero": Repair("ring_{}_zero", ZERO, slow_pair, _RING),
    "megatron": Repair("ring_{}_megatron", MEGATRON, slow_pair, _RING),
    "hooked-ddp": Repair("ring_{}_hooked_ddp", HOOKED_DDP, slow_pair, _RING),
    "uplink": Repair("reconnect_{}", DDP, slow_uplink, _RECONNECT, turned_off=[_MULTIPATH]),
    "no-path": nothing_to_gain,
    "from-start": slow_from_start,
    "ddp": Repair("ring_{}_ddp", DDP, slow_pair, _RING),
    "fsdp2": Repair("ring_{}_fsdp", FSDP2, slow_pair, _RING),
    "spine": Repair("multipath_{}", DDP, slow_spine, _MULTIPATH),
}
_PARTS = "overhead", *_FAULTS, "streams"


def run_part(name: str, measure: Callable[[], Figures]) -> None:
    """Saves its figures at once. If it fails, it says why and has none."""
    print(f"\nPart {name}", flush=True)
    began = time.monotonic()
    try:
        figures = measure()
    except Exception:
        traceback.print_exc()
        return
    title = f"Part {name}, in {time.monotonic() - began:.0f} s"
    publish(f"routes/{name}", figures, title, _rows(figures))


def saved_figures() -> Figures:
    """Those of the latest run of each part."""
    figures: Figures = {}
    for part in _PARTS:
        if (file := _PARTS_FOLDER / f"{part}.json").exists():
            figures |= json.loads(file.read_text())
    if "ring_degraded_ms_ddp" in figures:
        figures["stock_ms"] = figures["ring_healthy_ms_ddp"]
        figures["stock_slow_pair_ms"] = figures["ring_degraded_ms_ddp"]
    examples = "ring_steps_to_repair_ddp", "ring_steps_to_repair_fsdp", "multipath_steps_to_repair"
    if steps := [figures[name] for name in examples if name in figures]:
        figures["steps_to_repair"] = max(steps)
    return figures


def _rows(figures: Figures) -> list[tuple[str, str]]:
    return [("Figure", "Value"), *((name, f"{value:.4g}") for name, value in figures.items())]


def _run_on_lab(parts: list[str], placements: range, pairs: int) -> None:
    with running_lab() as lab:
        for part in parts:
            if part == "overhead":
                run_part(part, partial(healthy_overhead, lab, pairs))
            else:
                run_part(part, partial(_FAULTS[part], lab, placements))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--placements", type=int, default=3, help="Of each fault.")
    parser.add_argument("--pairs", type=int, default=5, help="Of runs, for the overhead.")
    options = parser.parse_args()
    if options.placements < 1 or options.pairs < 2:
        parser.error("it takes at least one placement and two pairs")

    _PARTS_FOLDER.mkdir(parents=True, exist_ok=True)
    files = {part: _PARTS_FOLDER / f"{part}.json" for part in options.parts}
    for file in files.values():
        file.unlink(missing_ok=True)
    try:
        if on_lab := [part for part in files if part != "streams"]:
            _run_on_lab(on_lab, range(options.placements), options.pairs)
        if "streams" in files:
            run_part("streams", partial(measure_streams, options.placements))
    finally:
        figures = saved_figures()
        publish("routes", figures, "The worst of the placements; compute is paced", _rows(figures))
    if failed := [part for part, file in files.items() if not file.exists()]:
        sys.exit(f"These parts have failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
