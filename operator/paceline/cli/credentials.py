"""`paceline credentials`."""

from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli.cluster import on_cluster

if TYPE_CHECKING:
    from paceline.client.access import Access


@on_cluster
async def credentials(
    access: "Access",
    host: Annotated[str, typer.Option(help="The name at which agents reach the operator.")],
    tls_secret: Annotated[str | None, typer.Option(help="For its certificate.")] = None,
    aggregator_secret: Annotated[str | None, typer.Option(help="For the tickets' key.")] = None,
) -> None:
    """Make the chart's Secrets, unless they exist."""
    from paceline.controller.credentials import ensure_secret, new_certificate, new_key

    for name, data in (tls_secret, new_certificate(host)), (aggregator_secret, new_key()):
        if name:
            made = await ensure_secret(access.api, access.namespace, name, data)
            typer.echo(f"secret/{name} {'created' if made else 'is kept'}")
