"""`paceline-agent`."""

import logging
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from prometheus_client import start_http_server

from paceline.telemetry.summary import is_uneventful
from paceline.wire.reports import MAX_INTERFACES, REPORT_PERIOD_S
from paceline_agent.aggregator.command import aggregate
from paceline_agent.collector import Collector
from paceline_agent.nics.command import nics
from paceline_agent.nics.watch import PortWatch
from paceline_agent.paths.member import Member, interface_names
from paceline_agent.uplink import Uplink

_INTERFACES_EVERY_S, _PODS_INTERFACES = 300, ("veth", "cali", "lxc")

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(nics)
app.command()(aggregate)


@app.callback()
def agent() -> None:
    """Paceline's node agent."""


@app.command()
def run(
    operator_url: Annotated[str, typer.Option(help="The operator's https:// address.")],
    ca_file: Annotated[
        Path, typer.Option(exists=True, help="The CA that signed the operator's certificate.")
    ],
    token_file: Annotated[
        Path, typer.Option(exists=True, help="A service account token bound to this pod.")
    ],
    pods_dir: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="The kubelet's pods folder.")
    ] = Path("/var/lib/kubelet/pods"),
    period: Annotated[
        float, typer.Option(min=0.2, max=5, help="Seconds between reports; half that in a Fabric.")
    ] = REPORT_PERIOD_S,
    metrics_address: Annotated[str, typer.Option(help="For /metrics.")] = "127.0.0.1",
    metrics_port: Annotated[int, typer.Option(help="For /metrics; 0 turns it off.")] = 0,
    routes_dir: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            writable=True,
            help="Enables the linux driver, which keeps the original routes here.",
        ),
    ] = None,
) -> None:
    """Report this node's telemetry and probe its paths until stopped. The chart runs this."""
    if not operator_url.startswith("https://"):
        raise typer.BadParameter("must start with https://", param_hint="--operator-url")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("httpx").setLevel(logging.WARNING)
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())

    if metrics_port:
        start_http_server(metrics_port, metrics_address)

    collector, ports, member = Collector(pods_dir), PortWatch(), Member(routes_dir)
    uplink = Uplink(operator_url, ca_file, token_file)
    skipped, interfaces_due = True, 0.0
    # A dead path stops a job outright, so what the probes find must not wait.
    while not stopped.wait(period / 2 if member.is_probing else period):
        report = collector.collect(ports.anomalies(), member.turn())
        if time.monotonic() >= interfaces_due:
            own = (name for name in interface_names() if not name.startswith(_PODS_INTERFACES))
            report = replace(report, interfaces=tuple(own)[:MAX_INTERFACES])
        # Most of a large cluster's reports are such, and the operator needs only every second one.
        skipped = not skipped and period <= REPORT_PERIOD_S and is_uneventful(report)
        if not skipped and (reply := uplink.send(report, member.detours)):
            collector.delivered(reply.strangers, reply.stride)
            member.hear(reply)
            if report.interfaces:
                interfaces_due = time.monotonic() + _INTERFACES_EVERY_S
        elif not skipped:
            interfaces_due = 0.0  # the operator may have restarted
