"""What one real agent spends on ranks that log a great deal."""

import asyncio
import gzip
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from fleet import RANKS_A_NODE, Member
from paceline.wire.channels import TELEMETRY_VOLUME
from paceline.wire.reports import REPORT_PERIOD_S
from paceline_lab.cluster.nodeless import LocalOperator
from paceline_lab.cluster.site import Site

RECORDS_A_SECOND = 200
_CAPTURE = Path(__file__).parents[1] / "tests/inspector/st-230-healthy-verbose"
_SETTLING_S = 10


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def agent_cores(site: Site, operator: LocalOperator, member: Member, seconds: int) -> float:
    """The lines are a real capture's verbose ones, over and over, with new numbers and times."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as pods:
        volume = Path(pods, member.pod["metadata"]["uid"], "volumes/kubernetes.io~empty-dir")
        (volume := volume / TELEMETRY_VOLUME).mkdir(parents=True)
        (token := site.folder / "agent-token").write_text(member.token)
        command = (
            *(Path(sys.executable).with_name("paceline-agent"), "run", f"--pods-dir={pods}"),
            f"--operator-url={operator.url}",
            f"--ca-file={operator.ca}",
            f"--token-file={token}",
        )
        site.ledger.start("agent", command, {})
        lines = list(
            map(json.loads, gzip.decompress(min(_CAPTURE.iterdir()).read_bytes()).splitlines())
        )
        began, marks = time.monotonic(), []
        for second in range(_SETTLING_S + seconds + 1):
            if second in (_SETTLING_S, _SETTLING_S + seconds):
                marks.append((time.monotonic(), cpu_seconds(site.ledger.pid("agent"))))
            for rank in range(RANKS_A_NODE):
                with (volume / f"rank-{rank}.log").open("a") as log:
                    log.writelines(_dump(lines, rank, second))
            await asyncio.sleep(began + second + 1 - time.monotonic())

        unread = sum(log.stat().st_blocks * 512 for log in volume.iterdir())
        written = sum(log.stat().st_size for log in volume.iterdir())
        site.ledger.kill("agent")
    if (
        unread > 2 * REPORT_PERIOD_S * written / (_SETTLING_S + seconds)
        or "WARN" in site.ledger.log("agent").read_text()
    ):
        raise SystemExit("the agent fell behind, or could not use or deliver what it read")
    (first_s, first_cpu), (last_s, last_cpu) = marks
    return (last_cpu - first_cpu) / (last_s - first_s)


def _dump(lines: list[dict[str, dict[str, object]]], rank: int, second: int) -> list[str]:
    dump = []
    for number in range(second * RECORDS_A_SECOND, (second + 1) * RECORDS_A_SECOND):
        line = lines[number % len(lines)]
        kind = "coll" if "coll_perf" in line else "p2p"
        line["metadata"] |= {"pid": 100 + rank, "dump_timestamp_us": time.time_ns() // 1000}
        line[f"{kind}_perf"][f"{kind}_sn"] = number
        dump.append(json.dumps(line, separators=(",", ":")) + "\n")
    return dump
