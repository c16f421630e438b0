"""Copies the training library to a folder, from which any Python can be made to load it.

An instrumented pod's init container runs `python -m paceline.library FOLDER`.
"""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

_FROM_THIS_PACKAGE = "pipeline", "wire"


def copy_library(folder: Path) -> None:
    """It holds what the `paceline-torch` wheel does."""
    spec, package = find_spec("paceline_torch"), Path(__file__).parent
    assert spec and spec.origin, "both are in one wheel"  # noqa: PT018
    sources = {f"paceline/{name}": package / name for name in _FROM_THIS_PACKAGE}
    sources["paceline_torch"] = Path(spec.origin).parent
    for name, source in sources.items():
        unwanted = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, folder / name, ignore=unwanted, dirs_exist_ok=True)
    shutil.copy(package / "__init__.py", folder / "paceline")


if __name__ == "__main__":
    copy_library(Path(sys.argv[1]))
