"""The flags of the commands that instrument pods."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from paceline.workload.instrumentation import Instrumentation

InstrumentByDefault = Annotated[
    bool, typer.Option("--instrument", help="Instrument jobs that do not set spec.instrument.")
]
LibraryImage = Annotated[
    str | None,
    typer.Option(metavar="IMAGE", help="Paceline's own, from which pods copy the library."),
]


def instrumentation(image: str | None, by_default: bool) -> "Instrumentation":
    from paceline.workload.instrumentation import DEFAULT_IMAGE, Instrumentation

    return Instrumentation(image or DEFAULT_IMAGE, by_default)
