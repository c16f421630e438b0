"""`paceline-agent aggregate`."""

import logging
import resource
import signal
import socket
import threading
from pathlib import Path
from typing import Annotated

import typer
from prometheus_client import start_http_server

from paceline.api.reduction import AGGREGATOR_PORT
from paceline.wire.frames import MAX_WINDOW
from paceline.wire.tickets import TicketError, read_key

log = logging.getLogger(__name__)


def aggregate(
    key_file: Annotated[Path, typer.Option(help="The key with which the operator signs tickets.")],
    address: Annotated[str, typer.Option(help="The IPv4 address to listen at.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65_535, help="For the jobs.")] = AGGREGATOR_PORT,
    jobs: Annotated[int, typer.Option(min=1, max=1024, help="The most at one time.")] = 16,
    window: Annotated[
        int,
        typer.Option(min=1, max=MAX_WINDOW, help="A node's messages in flight, of 128 KiB each."),
    ] = 4,
    stall_seconds: Annotated[
        float, typer.Option(min=0.1, help="How long one node may hold up the others.")
    ] = 10,
    metrics_port: Annotated[
        int, typer.Option(min=0, max=65_535, help="For /metrics; 0 turns it off.")
    ] = 0,
) -> None:
    """Sum the gradients of the jobs that the operator has authorised, until stopped."""
    # Imported here so that an agent exports none of these metrics.
    from paceline_agent.aggregator.server import Aggregator
    from paceline_agent.aggregator.sums import Pool

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        read_key(key_file)
    except TicketError as error:
        raise typer.BadParameter(str(error), param_hint="--key-file") from None
    try:
        listener = socket.create_server((address, port), backlog=1024)
        if metrics_port:
            start_http_server(metrics_port, address)
    except OSError as error:
        raise typer.BadParameter(f"cannot listen at {address}: {error.strerror}") from None
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    log.info("Listening at %s:%d.", *listener.getsockname())
    Aggregator(listener, key_file, Pool(jobs, window), stall_seconds).serve(stopped)
