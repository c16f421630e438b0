"""Where the lab keeps things, and where it finds the chart and the examples."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).parent
_SOURCES = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parents[1]

CHART = _SOURCES / "charts/paceline"
EXAMPLE = _SOURCES / "examples/pipeline"
ALL_REDUCE_EXAMPLE = _SOURCES / "examples/allreduce"
COLLECTIVES_EXAMPLE = _SOURCES / "examples/collectives"
REBALANCE_EXAMPLE = _SOURCES / "examples/rebalance"
CHECKPOINT_EXAMPLE = _SOURCES / "examples/checkpoint"
FRAMEWORK_TESTS = _SOURCES / "tests/frameworks"
"""Only in a checkout."""
FABRIC_EXAMPLES = _SOURCES / "examples/fabric"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "paceline").resolve()


def lab_folder() -> Path:
    return Path(os.environ.get("PACELINE_LAB_DIR") or cache_folder() / "lab").resolve()
