"""`paceline-agent nics`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from paceline.telemetry.counters import Port, trouble_of
from paceline_agent.nics.ethtool import saved_port
from paceline_agent.nics.sysfs import rdma_ports
from paceline_agent.nics.watch import NO_TRAFFIC, all_ports

_MAX_FILE_BYTES = 4 * 2**20


def nics(
    sysfs: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", exists=True, file_okay=False, help="Stands for /sys/class/infiniband."
        ),
    ] = None,
    ethtool: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", exists=True, dir_okay=False, help="Saved `ethtool -S` output."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every counter, as JSON.")] = False,
) -> None:
    """Show this node's RDMA ports and interfaces, or only those in the given copies."""
    ports = [port for port, _ in rdma_ports(sysfs)] if sysfs else []
    if sysfs and not ports:
        typer.echo(f"notice: {sysfs} has no DEVICE/ports/NUMBER folder", err=True)
    for file in ethtool or ():
        ports.append(_read(file))
    if not sysfs and not ethtool:
        ports = all_ports()

    if as_json:
        typer.echo(json.dumps([asdict(p) | {"saturated": p.saturated} for p in ports], indent=2))
        return
    heading = "Port", "Gb/s", "Sent", "Received", "Counted since the last reset"
    table = Table(*heading, box=box.SIMPLE_HEAD, show_edge=False)
    for port in ports:
        traffic = ("?" if n is None else decimal(n) for n in (port.tx_bytes, port.rx_bytes))
        rate = f"{port.rate_gbps:g}" if port.rate_gbps else "?"
        table.add_row(Text(port.name), rate, *traffic, Text(_signs(port)))
    Console().print(table)


def _read(file: Path) -> Port:
    with file.open(encoding="utf-8-sig", errors="replace") as opened:
        text = opened.read(_MAX_FILE_BYTES + 1)
    if len(text) > _MAX_FILE_BYTES:
        problem = f"is over {_MAX_FILE_BYTES >> 20} MiB"
    elif (port := saved_port(file.stem, text)).counters:
        return port
    else:
        problem = "has no `name: number` line in UTF-8"
    raise typer.BadParameter(f"{str(file)!r} {problem}", param_hint="--ethtool")


def _signs(port: Port) -> str:
    lines = sorted(
        f"{trouble}: {name} {value:,}"
        for name, value in port.counters.items()
        if value and name not in port.saturated and (trouble := trouble_of(name))
    )
    lines += (f"stuck at its highest: {name}" for name in port.saturated)
    if unreadable := sum(value is None for value in port.counters.values()):
        lines.append(f"{unreadable} counters cannot be read")
    lines += [NO_TRAFFIC] * (port.tx_bytes is None)
    return "\n".join(lines) or "nothing"
