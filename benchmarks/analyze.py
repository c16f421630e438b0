"""`paceline analyze` on five million simulated records, beside json.loads and pandas."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from paceline.analysis.views import bus_factor
from paceline.telemetry.nccl.operations import Rows, Stream, count
from results import publish
from simulated_logs import Logging, SimulatedLogs, host_name
from simulator import MIB, Collective, Compute, Habits, Layout, Simulation, Trouble

LAYOUT = Layout(
    tp=8,
    dp=16,
    pp=1,
    ranks_per_host=8,
    step=(
        *(Compute(40), Collective("tp", "AllReduce", 16 * MIB)) * 4,
        Collective("dp", "ReduceScatter", 4 * MIB),
        Collective("dp", "AllGather", 2 * MIB),
        Collective("world", "AllReduce", MIB // 16),
        Collective("world", "AllReduce", 8 * MIB),
    ),
)
_RECORDS_A_STEP = 8 * LAYOUT.ranks
_LATE_RANK = 77
_ROUNDS = 3


def write_logs(folder: Path, records: int) -> int:
    steps = -(-records // _RECORDS_A_STEP)
    late = Trouble(
        steps=range(steps // 2, steps // 2 + 100), slow_ranks=(_LATE_RANK,), strength=0.5
    )
    logs = SimulatedLogs(Simulation(LAYOUT, Habits(), [late], steps, seed=0), Logging(), seed=0)
    folder.mkdir()
    for process in {stream.process for stream in logs.operations}:
        own = ((s, rows) for s, rows in logs.operations.items() if s.process == process)
        lines = sorted(line for stream, rows in own for line in _lines(stream, rows))
        (folder / f"{process.host}-pid{process.pid}.log").write_text("".join(t for _, t in lines))
    return count(logs.operations)


def _lines(stream: Stream, rows: Rows) -> list[tuple[int, str]]:
    """Key for key what the 2.30 plugin writes in its plain mode."""
    identity = int.from_bytes(stream.communicator.encode().ljust(8, b"x")) * 2654435761 % 16**14
    bus = bus_factor(stream.operation, stream.ranks) * rows.size_bytes / rows.duration_us / 1000
    columns = rows.sequence, rows.size_bytes, rows.duration_us, rows.logged_us, bus
    return [
        (
            at,
            f'{{"header":{{"id":"0x{identity:x}","comm_name":"unknown","rank":{stream.rank},'
            f'"n_ranks":{stream.ranks},"nnodes":{stream.nodes}}},"metadata":{{'
            '"inspector_output_format_version":"v4.0","git_rev":"v2.30.7-1",'
            f'"rec_mechanism":"nccl_profiler_interface","dump_timestamp_us":{at},'
            f'"hostname":"{stream.host}","pid":{stream.pid}}},"coll_perf":{{'
            f'"coll":"{stream.operation}","coll_sn":{sn},"coll_msg_size_bytes":{size},'
            f'"coll_exec_time_us":{us},"coll_timing_source":"kernel_gpu",'
            f'"coll_algobw_gbs":{size / us / 1000:.6f},"coll_busbw_gbs":{gbs:.6f}}}}}\n',
        )
        for sn, size, us, at, gbs in zip(*(column.tolist() for column in columns), strict=True)
    ]


def pandas_seconds(folder: Path) -> float:
    """The same four views, as a careful user would make them. Start-up is not counted."""
    import pandas as pd

    began, rows = time.perf_counter(), []
    for log in folder.iterdir():
        with log.open() as lines:
            for line in lines:
                record = json.loads(line)
                rows.append(record["header"] | record["metadata"] | record["coll_perf"])
    frame = pd.DataFrame(rows)
    frame["class"] = np.select(
        [frame.n_ranks == 1, frame.nnodes == 1, frame.nnodes == frame.n_ranks],
        ["single rank", "NVLink only", "NIC only"],
        "mixed",
    )
    frame["bin"] = pd.cut(frame.dump_timestamp_us, 12)
    bucket = ["coll", "coll_msg_size_bytes", "n_ranks", "nnodes"]
    for view in [], ["bin"], ["hostname"], ["class"]:
        groups = frame.groupby(bucket + view, observed=True).coll_busbw_gbs
        groups.agg(["count", "min", "max", "mean", "std"])
        groups.quantile([0.25, 0.5, 0.75])
    return time.perf_counter() - began


def run_paceline(folder: Path, *flags: str) -> tuple[float, float]:
    """The whole command's seconds, and the most MiB that it and its workers held together."""
    command = [str(Path(sys.executable).with_name("paceline")), "analyze", str(folder), "--json"]
    began, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen([*command, *flags], stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            peak = max(peak, _peak_kib(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
        seconds = time.perf_counter() - began
        output.seek(0)
        said = [(finding["kind"], finding["hosts"]) for finding in json.load(output)["findings"]]
    if said != [("Compute", [host_name(_LATE_RANK // LAYOUT.ranks_per_host)])]:
        sys.exit(f"The analysis is wrong: {said}")
    return seconds, peak / 1024


def _peak_kib(pid: int) -> int:
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return int(status.partition("VmHWM:")[2].split()[0]) + sum(
            map(_peak_kib, map(int, children))
        )
    except (OSError, IndexError):
        return 0


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=5_000_000)
    wanted = parser.parse_args().records
    with tempfile.TemporaryDirectory() as scratch:
        whole, tenth, store = (Path(scratch, name) for name in ("whole", "tenth", "store"))
        records, fewer = write_logs(whole, wanted), write_logs(tenth, wanted // 10)
        os.sync()
        rounds = [
            (*run_paceline(whole), run_paceline(tenth)[0], pandas_seconds(tenth) * records / fewer)
            for _ in range(_ROUNDS)
        ]
        seconds, peak, tenth_seconds, baseline = map(median, zip(*rounds, strict=True))
        run_paceline(whole, f"--parquet={store}")
        figures = {
            "records": records,
            "seconds": seconds,
            "seconds_for_a_tenth": tenth_seconds,
            "time_ratio_for_ten_times_the_records": seconds / tenth_seconds,
            "pandas_seconds_scaled": baseline,
            "speedup_vs_pandas": baseline / seconds,
            "peak_rss_mib": peak,
            "parquet_ratio": _bytes_in(whole) / _bytes_in(store),
        }
    rows = [("Figure", "Value"), *((name, f"{value:,.1f}") for name, value in figures.items())]
    publish("analyze", figures, "Analysing simulated logs", rows)


if __name__ == "__main__":
    main()
