"""`paceline validate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from paceline.cli.cluster import Kubeconfig, KubeContext, Namespace, Target

if TYPE_CHECKING:
    from paceline.client.access import Access


def validate(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="- is standard input.")],
    cluster: Annotated[
        bool | None,
        typer.Option(
            help="Also check the policies, nodes and interfaces that they name. By default, if a "
            "cluster with Paceline answers.",
            show_default=False,
        ),
    ] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Check TrainingJobs, policies and Fabrics before you apply them. A mistake exits with 1."""
    from paceline.analysis.terminal import plain
    from paceline.analysis.validation.files import check_files
    from paceline.client.references import missing_references

    checked = check_files(files)
    resources = [each.resource for each in checked if each.resource]

    async def check_references(access: "Access") -> None:
        for each in checked:
            if each.resource:
                each.mistakes += [
                    m async for m in missing_references(access, each.resource, resources)
                ]

    target, unchecked = Target(namespace=namespace, context=context, kubeconfig=kubeconfig), None
    if cluster or (cluster is None and (context or kubeconfig)):
        target.run(check_references)
    elif cluster is None and resources:
        unchecked = target.attempt(check_references)

    console = Console(highlight=False, soft_wrap=True)
    for each in checked:
        where = ": ".join(filter(None, (str(each.file), each.title)))
        for mistake in each.mistakes:
            console.print(plain(f"{where}: ", "bold"), plain(mistake, "red"), sep="")
        if not each.mistakes:
            console.print(plain(f"{where}: ", "bold"), plain("ok", "green"), sep="")
    if unchecked:
        notice = f"notice: what they name in the cluster was not checked: {unchecked}"
        Console(stderr=True, soft_wrap=True).print(plain(notice, "yellow"))
    if any(each.mistakes for each in checked):
        raise typer.Exit(1)
