"""`paceline nodes`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from paceline.cli.actions import show
from paceline.cli.cluster import Output, on_cluster
from paceline.cli.failure import fail

if TYPE_CHECKING:
    from paceline.client.access import Access


class Order(StrEnum):
    CLEAR = "clear"
    MARK = "mark"


@on_cluster
async def nodes(
    access: "Access",
    order: Annotated[
        Order | None, typer.Argument(help="Release a node after repair, or take it as suspect.")
    ] = None,
    node: Annotated[str | None, typer.Argument(help="That node.")] = None,
    reason: Annotated[str | None, typer.Option(help="Why it is marked.")] = None,
    output: Output = None,
) -> None:
    """Rank nodes by what they have cost jobs; or clear or mark one."""
    from paceline.client import nodes as client

    if not order:
        records, rules = await client.ranked_nodes(access)
        if output:
            return output.print(client.nodes_json(records, rules))
        return Console(highlight=False).print(client.node_list(records, rules))
    if not node:
        fail(f"name the node: paceline nodes {order} NODE")
    if order is Order.CLEAR:
        return show(await client.clear(access, node), output)
    if not reason:
        fail("say why, with --reason")
    return show(await client.mark(access, node, reason), output)
