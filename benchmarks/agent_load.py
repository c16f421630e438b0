"""What one real agent spends on ranks that log a great deal."""

import asyncio
import gzip
import json
import os
import re
import socket
import sys
import tempfile
import time
from pathlib import Path

import httpx

from fleet import Member
from paceline.wire.channels import PULSES_SUFFIX, TELEMETRY_VOLUME
from paceline.wire.records import Heartbeat
from paceline.wire.reports import REPORT_PERIOD_S
from paceline_lab.cluster.nodeless import LocalOperator, total
from paceline_lab.cluster.site import Site
from simulated_ranks import RANKS_A_NODE

RECORDS_A_SECOND, _CHANNELS = 1000, 24
_CAPTURE = Path(__file__).parents[1] / "tests/inspector/st-230-healthy-verbose"
_SETTLING_S = 10


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def agent_load(
    site: Site, operator: LocalOperator, member: Member, seconds: int
) -> dict[str, float]:
    """Each rank writes a step's heartbeat and its Inspector dump once a second."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as pods:
        volume = Path(pods, member.pod["metadata"]["uid"], "volumes/kubernetes.io~empty-dir")
        (volume := volume / TELEMETRY_VOLUME).mkdir(parents=True)
        (token := site.folder / "agent-token").write_text(member.token)
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        command = (
            *(Path(sys.executable).with_name("paceline-agent"), "run", f"--pods-dir={pods}"),
            f"--operator-url={operator.url}",
            f"--ca-file={operator.ca}",
            f"--token-file={token}",
            f"--metrics-port={port}",
        )
        site.ledger.start("agent", command, {})
        await asyncio.sleep(3 * REPORT_PERIOD_S)  # it reads a pod once the operator has claimed it
        line, began, marks = _line(), time.monotonic(), []
        for second in range(steps := _SETTLING_S + seconds + 1):
            if second in (_SETTLING_S, _SETTLING_S + seconds):
                marks.append((time.monotonic(), cpu_seconds(site.ledger.pid("agent"))))
            for rank in range(RANKS_A_NODE):
                _write_step(volume, line, rank, second)
            await asyncio.sleep(began + second + 1 - time.monotonic())
        await asyncio.sleep(2 * REPORT_PERIOD_S)
        async with httpx.AsyncClient() as client:
            page = (await client.get(f"http://127.0.0.1:{port}/metrics")).text
        site.ledger.kill("agent")
    if "WARN" in site.ledger.log("agent").read_text():
        raise SystemExit("the agent could not use or deliver what it read")
    used, lost = (total(page, "paceline_agent_lines_total", result=r) for r in ("used", "lost"))
    (first_s, first_cpu), (last_s, last_cpu) = marks
    return {
        "agent_cores": (last_cpu - first_cpu) / (last_s - first_s),
        "agent_lines_lost": steps * RANKS_A_NODE * (RECORDS_A_SECOND + 1) - used + lost,
        "agent_line_bytes": len(line),
    }


def _line() -> str:
    """A real capture's, widened to more channels, with blanks for what changes."""
    lines = map(json.loads, gzip.decompress(min(_CAPTURE.iterdir()).read_bytes()).splitlines())
    line = next(each for each in lines if "coll_perf" in each)
    perf = line["coll_perf"]
    for trace in perf["event_trace_sn"], perf["event_trace_ts"]:
        trace["kernel_events"] = trace["kernel_events"][:1] * _CHANNELS
    perf["event_trace_ts"]["kernel_events"][-1] = perf["event_trace_ts"]["kernel_events"][0] | {
        "kernel_stop_ts": "%(ended)d"
    }
    line["header"] |= {"rank": "%(rank)d", "n_ranks": RANKS_A_NODE}
    line["metadata"] |= {"pid": "%(pid)d", "dump_timestamp_us": "%(now)d"}
    perf["coll_sn"] = "%(number)d"
    return re.sub(r'"(%\(\w+\)d)"', r"\1", json.dumps(line, separators=(",", ":"))) + "\n"


def _write_step(volume: Path, line: str, rank: int, step: int) -> None:
    now, pid = time.time_ns() // 1000, 100 + rank
    heartbeat = Heartbeat(
        run="0",
        rank=rank,
        world_size=RANKS_A_NODE,
        pid=pid,
        steps_done=step + 1,
        step_ms=1000,
        ended_us=now,
    )
    with (volume / f"rank-{rank}{PULSES_SUFFIX}").open("ab") as file:
        file.write(heartbeat.encode())
    known, first = {"rank": rank, "pid": pid, "now": now}, step * RECORDS_A_SECOND
    with (volume / f"rank-{rank}.log").open("a") as log:
        log.writelines(
            line % (known | {"number": first + n, "ended": now - 900 * (RECORDS_A_SECOND - n)})
            for n in range(RECORDS_A_SECOND)
        )
