"""`paceline`."""

import asyncio
import logging
import ssl
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from paceline import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"paceline {__version__}")
        raise typer.Exit


@app.callback()
def paceline(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Finds stragglers in training jobs on Kubernetes, and repairs the running job."""


@app.command()
def operator(
    tls_cert: Annotated[Path, typer.Option(exists=True, help="The certificate that agents see.")],
    tls_key: Annotated[Path, typer.Option(exists=True, help="Its private key.")],
    agent_account: Annotated[
        str, typer.Option(metavar="NAMESPACE:NAME", help="The agents' service account.")
    ],
    report_port: Annotated[int, typer.Option(help="For the agents' reports.")] = 8443,
    metrics_port: Annotated[int, typer.Option(help="For /metrics, /healthz and /readyz.")] = 8080,
) -> None:
    """Run the operator until stopped. The chart runs this, as one replica."""
    # Imported here because the Kubernetes client takes a second to load.
    from kubernetes.aio.config import ConfigException

    from paceline.controller.main import run_operator
    from paceline.kube import ApiError

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        tls.load_cert_chain(tls_cert, tls_key)
    except OSError as error:
        _fail(f"{tls_cert} and {tls_key} are not a PEM certificate and its key: {error}")
    try:
        asyncio.run(
            run_operator(
                tls=tls,
                agent_user=f"system:serviceaccount:{agent_account}",
                report_port=report_port,
                metrics_port=metrics_port,
            )
        )
    except (ApiError, ConfigException, OSError) as error:
        _fail(f"the operator cannot start: {error}")


def _fail(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)
