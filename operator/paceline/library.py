"""Copies the training library to a folder, from which any Python can be made to load it.

An instrumented pod's init container runs `python -m paceline.library FOLDER`.
"""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

_FROM_THIS_PACKAGE = "pipeline", "wire"


def copy_library(folder: Path) -> None:
    """Copies what the `paceline-torch` wheel holds. No Python finds a copy that was cut short."""
    spec, package = find_spec("paceline_torch"), Path(__file__).parent
    assert spec and spec.origin, "both are in one wheel"  # noqa: PT018
    library, draft = folder / "paceline_torch", folder / "draft"
    if library.exists():  # a pod's init containers run again if its sandbox is made anew
        return
    for name in _FROM_THIS_PACKAGE:
        _copy(package / name, folder / "paceline" / name)
    shutil.copy(package / "__init__.py", folder / "paceline")
    _copy(Path(spec.origin).parent, draft)
    draft.rename(library)


def _copy(source: Path, target: Path) -> None:
    unwanted = shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, target, ignore=unwanted, dirs_exist_ok=True)


if __name__ == "__main__":
    copy_library(Path(sys.argv[1]))
