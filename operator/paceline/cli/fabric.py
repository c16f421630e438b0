"""`paceline fabric`."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from paceline.cli.cluster import Format, Output, on_cluster

if TYPE_CHECKING:
    from paceline.client.access import Access


@on_cluster
async def fabric(
    access: "Access",
    name: Annotated[str | None, typer.Argument(help="By default, every Fabric.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as -o json.")] = False,
    release: Annotated[
        bool,
        typer.Option(
            "--release",
            help="First restore every path, and keep them so for a minute. Uninstalling does this.",
        ),
    ] = False,
    output: Output = None,
) -> None:
    """Show the health of each path, and the plan in force."""
    from paceline.analysis.fabric import print_fabric
    from paceline.controller.release import read_fabrics, release_fabrics

    fabrics = await (release_fabrics if release else read_fabrics)(access.api, name)
    if output := Format.JSON if as_json else output:
        output.print({each.metadata.name: each.status.to_manifest() for each in fabrics})
    elif not fabrics:
        typer.echo("There is no Fabric, so Paceline touches no route.")
    else:
        console = Console(highlight=False)
        for each in fabrics:
            print_fabric(each, console)
