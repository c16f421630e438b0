"""Gives a command kubectl's flags, and the connection that they ask for."""

import functools
import inspect
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from paceline.cli.failure import fail

if TYPE_CHECKING:
    from paceline.client.access import Access

T = TypeVar("T")
_COMPLETION_PATIENCE_S = 3


def _flag(*names: str, **details: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Cluster", show_default=False, **details)


Namespace = Annotated[
    str | None, _flag("--namespace", "-n", metavar="NAME", help="By default, the context's.")
]
AllNamespaces = Annotated[bool, _flag("--all-namespaces", "-A", help="Look in every namespace.")]
KubeContext = Annotated[
    str | None, _flag("--context", metavar="NAME", help="The kubeconfig's context to use.")
]
Kubeconfig = Annotated[
    str | None, _flag("--kubeconfig", metavar="FILE", help="By default, as kubectl finds it.")
]
_OperatorNamespace = Annotated[
    str | None,
    _flag(
        "--paceline-namespace",
        metavar="NAME",
        envvar="PACELINE_NAMESPACE",
        help="The operator's, if there are several or you may not look for it.",
    ),
]


class _Unworkable(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class Target:
    namespace: Namespace = None
    all_namespaces: AllNamespaces = False
    context: KubeContext = None
    kubeconfig: Kubeconfig = None
    paceline_namespace: _OperatorNamespace = None

    def run(self, work: "Callable[[Access], Awaitable[T]]") -> T:
        try:
            return self._run(work)
        except _Unworkable as error:
            fail(str(error))

    def attempt(self, work: "Callable[[Access], Awaitable[None]]") -> str | None:
        """Returns why it could not be done, if so."""
        try:
            return self._run(work)
        except _Unworkable as error:
            return str(error)

    def _run(self, work: "Callable[[Access], Awaitable[T]]") -> T:
        # Imported here because the Kubernetes client takes a second to load.
        import asyncio

        from pydantic import ValidationError

        from paceline.client.access import ClientError, connected
        from paceline.kube import ApiError

        async def with_access() -> T:
            namespace = "" if self.all_namespaces else self.namespace or None
            places = self.context, self.kubeconfig, namespace, self.paceline_namespace
            async with connected(*places) as access:
                return await work(access)

        try:
            return asyncio.run(with_access())
        except BrokenPipeError:
            raise
        except (ApiError, ClientError, OSError) as error:
            raise _Unworkable(error) from None
        except ValidationError as error:
            advice = "Use the version that the operator has"
            raise _Unworkable(f"cannot read the cluster's {error.title}. {advice}") from None


def on_cluster(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Makes a command of a coroutine whose first parameter takes the Access."""
    _, *own = inspect.signature(command).parameters.values()
    flags = inspect.signature(Target).parameters

    def run(**given: Any) -> None:
        target = Target(**{name: given.pop(name) for name in flags})
        target.run(functools.partial(command, **given))

    parameters = [*own, *flags.values()]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(run)["__signature__"] = inspect.Signature(parameters)
    return run


def complete_job(ctx: typer.Context, incomplete: str) -> list[str]:
    import asyncio
    import contextlib
    import io

    given = {name: ctx.params.get(name) for name in inspect.signature(Target).parameters}
    target = Target(**{name: value for name, value in given.items() if value})
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(typer.Exit):
        jobs = target.run(lambda access: asyncio.wait_for(access.jobs(), _COMPLETION_PATIENCE_S))
        return [job.metadata.name for job in jobs if job.metadata.name.startswith(incomplete)]
    return []


class Format(StrEnum):
    JSON = "json"
    YAML = "yaml"

    def print(self, data: object) -> None:
        import yaml

        text = json.dumps(data, indent=2)
        if self is Format.YAML:
            text = yaml.safe_dump(json.loads(text), sort_keys=False, allow_unicode=True).rstrip()
        typer.echo(text)


Output = Annotated[Format | None, typer.Option("--output", "-o", help="Print data, not text.")]
Job = Annotated[str, typer.Argument(help="The TrainingJob.", autocompletion=complete_job)]
AnyJob = Annotated[str | None, typer.Argument(help="The TrainingJob.", autocompletion=complete_job)]
