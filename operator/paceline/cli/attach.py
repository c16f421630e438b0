"""`paceline attach`."""

import contextlib
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli.cluster import Kubeconfig, KubeContext, Namespace, Target
from paceline.cli.failure import fail, warn
from paceline.cli.instrumenting import LibraryImage, instrumentation

if TYPE_CHECKING:
    from paceline.api.base import Manifest
    from paceline.client.access import Access
    from paceline.workload.owners import OwnerKind

_HOW_TO_PATCH = """\
For step times and remedies, its pods need Paceline's volumes from their next start. Save this
JSON patch, which --patch prints alone, and apply it to the job's manifest:
  kubectl patch --local -f MANIFEST --type=json --patch-file=PATCH -o yaml
"""
_FOR_MPI = """\
Ranks that mpirun starts over SSH do not get their container's variables. Give mpirun each one
that the patch sets, as -x NAME=VALUE.
"""
_Found = tuple["OwnerKind", "Manifest", "Manifest | None"]
"""A job's kind and version, the job, and its runtime."""


def attach(
    owner: Annotated[
        str,
        typer.Argument(
            metavar="KIND/NAME", help="A pytorchjob, trainjob, mpijob, jobset or vcjob."
        ),
    ],
    file: Annotated[
        Path | None, typer.Option("--filename", "-f", help="Read it here, not from the cluster.")
    ] = None,
    container: Annotated[
        str | None, typer.Option(help="The one that trains. By default, the one with GPUs.")
    ] = None,
    inspector: Annotated[
        str | None, typer.Option(metavar="PLUGIN", help="Also turn on NCCL Inspector.")
    ] = None,
    instrument: Annotated[
        bool, typer.Option("--instrument", help="Also bring the training library into its pods.")
    ] = False,
    library_image: LibraryImage = None,
    patch: Annotated[bool, typer.Option("--patch", help="Print only the patch.")] = False,
    namespace: Namespace = None,
    context: KubeContext = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print a TrainingJob that watches another operator's job, and the patch that wires its pods.

    It changes nothing. Pipe it to `kubectl apply -f -`; the patch is only a comment there.
    """
    from paceline.analysis.errors import AnalysisError
    from paceline.analysis.manifests import as_yaml
    from paceline.api.base import without_nulls
    from paceline.workload.owners import Owner, OwnerError, owner_kinds, runtime_of

    word, _, name = owner.partition("/")
    if not name:
        fail(f"give the job as KIND/NAME, such as pytorchjob/llama, not {owner!r}")
    if inspector is not None and not inspector.startswith("/"):
        fail("--inspector must be the plugin's absolute path in the image")
    if library_image and not instrument:
        fail("--library-image has no effect without --instrument")
    target = Target(namespace=namespace, context=context, kubeconfig=kubeconfig)
    try:
        kinds = owner_kinds(word)
        kind = kinds[0]
        kind, body, runtime = (
            _read(file, kinds, name) if file else target.run(lambda to: _fetch(to, kinds, name))
        )
        if (wanted := runtime_of(kind, body)) and not runtime:
            warn(f"{' '.join(wanted)} was not found, so its launcher is taken to be no rank.")
        body = without_nulls(body)
        if namespace:
            body["metadata"].setdefault("namespace", namespace)
        found = Owner(
            kind,
            body,
            container,
            inspector,
            instrumentation(library_image, True).image if instrument else None,
            runtime and without_nulls(runtime),
        )
        job, changes = found.training_job(), found.patch()
    except (OwnerError, AnalysisError) as error:
        fail(str(error))
    except KeyError as error:
        fail(f"{owner} lacks the field {error}, which a {kind.kind} of {kind.api_version} has")
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        fail(f"{owner} is not shaped like a {kind.kind} of {kind.api_version}: {error}")

    how = _FOR_MPI * found.uses_mpi + _HOW_TO_PATCH
    advice = how + as_yaml(changes) if changes else "Its pods need no patch.\n"
    typer.echo(
        as_yaml(changes) if patch else as_yaml(job) + textwrap.indent(advice, "# "), nl=False
    )


async def _fetch(access: "Access", kinds: "list[OwnerKind]", name: str) -> _Found:
    from paceline.client.access import ClientError
    from paceline.kube import ApiError, Kind
    from paceline.workload.owners import runtime_of

    api = access.api
    served = [kind for kind in kinds if kind.plural in await api.served(kind.api_version)]
    if not served:
        versions = " or ".join(kind.api_version for kind in kinds)
        advice = "Check --context, or give its manifest with -f"
        raise ClientError(f"this cluster has no {kinds[0].plural} of {versions}. {advice}")
    kind = served[0]
    body = await api.get(Kind(kind.api_version, kind.kind, kind.plural), access.namespace, name)
    if not body:
        raise ClientError(
            f"there is no {kind.aliases[0]} {name} in the namespace {access.namespace}"
        )
    if wanted := runtime_of(kind, body):
        runtimes = Kind(kind.api_version, wanted[0], f"{wanted[0].lower()}s")
        namespace = "" if wanted[0].startswith("Cluster") else access.namespace
        with contextlib.suppress(ApiError):  # a tenant may not be allowed to read it
            return kind, body, await api.get(runtimes, namespace, wanted[1])
    return kind, body, None


def _read(file: Path, kinds: "list[OwnerKind]", name: str) -> _Found:
    from paceline.analysis.errors import AnalysisError
    from paceline.analysis.manifests import manifests_in
    from paceline.workload.owners import name_of, runtime_of

    kind = kinds[0]
    with manifests_in(file) as objects:
        group = kind.api_version.partition("/")[0]
        ours = [o for o in _unwrapped(objects) if str(o.get("apiVersion")).startswith(group)]
        found = {name_of(each): each for each in ours if each.get("kind") == kind.kind}
        if body := found.get(name.rstrip("-")):
            kind = next((each for each in kinds if each.api_version == body["apiVersion"]), kind)
            wanted = runtime_of(kind, body)
            runtime = next((o for o in ours if (o.get("kind"), name_of(o)) == wanted), None)
            return kind, body, runtime
        held = sorted({f"{each.get('kind')} of {each.get('apiVersion')}" for each in objects})
        hint = f"It has {', '.join(found)}" if any(found) else "It has none with a name"
        if not found:
            hint = (
                f"It has {', '.join(held) or 'no object'}, and no {kind.kind} of {kind.api_version}"
            )
        raise AnalysisError(f"there is no {kind.aliases[0]} {name} in it. {hint}")


def _unwrapped(objects: "list[Manifest]") -> "Iterator[Manifest]":
    for each in objects:
        yield each
        if each.get("kind") == "AppWrapper":
            yield from (component["template"] for component in each["spec"]["components"])
