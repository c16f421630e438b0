"""`paceline fabric`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from paceline.cli.failure import fail

if TYPE_CHECKING:
    from paceline.api.fabric import Fabric


def fabric(
    name: Annotated[str | None, typer.Argument(help="By default, every Fabric.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each status, as JSON.")] = False,
    release: Annotated[
        bool,
        typer.Option(
            "--release",
            help="First restore every path, and keep them so for a minute. Uninstalling does this.",
        ),
    ] = False,
) -> None:
    """Show the health of each path, and the plan in force. It uses your kubeconfig."""
    # Imported here because the Kubernetes client takes a second to load.
    import asyncio

    from kubernetes.aio.config import ConfigException

    from paceline.analysis.fabric import print_fabric
    from paceline.kube import ApiError

    try:
        fabrics = asyncio.run(_fetch(name, release))
    except (ApiError, ConfigException, OSError) as error:
        fail(str(error))
    if as_json:
        statuses = {each.metadata.name: each.status.to_manifest() for each in fabrics}
        typer.echo(json.dumps(statuses, indent=2))
    elif not fabrics:
        typer.echo("There is no Fabric, so Paceline touches no route.")
    else:
        console = Console(highlight=False)
        for each in fabrics:
            print_fabric(each, console)


async def _fetch(name: str | None, release: bool) -> "list[Fabric]":
    from paceline.controller.release import read_fabrics, release_fabrics
    from paceline.kube import Kube

    api = await Kube.connect()
    try:
        return await (release_fabrics if release else read_fabrics)(api, name)
    finally:
        await api.close()
