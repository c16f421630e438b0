"""What differs between the demo's scenarios, apart from their faults."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from paceline.api.base import Manifest
from paceline_lab import paths
from paceline_lab.frameworks import add_framework

SLOW_FABRIC_MEGABITS = 200
SPINE_MEGABITS, SLOW_MEGABITS = 200, 20
SLOW_GPU_POD = 1


@dataclass(frozen=True, kw_only=True)
class Script:
    job: str
    example: Path
    paced: str
    trouble: str
    repair: str
    helm_flags: tuple[str, ...] = ()
    limits_spines: bool = False
    slow_link: tuple[int, int] = (2, 3)
    """The pods between which a pipeline's packets are delayed."""
    prepare: Callable[[Manifest], None] = lambda _: None
    """Takes the TrainingJob's spec."""


PIPELINE = Script(
    job="an unmodified four-stage PyTorch pipeline",
    example=paths.EXAMPLE,
    paced="Stage time",
    trouble="slow link",
    repair="re-planned",
)
TORCHTITAN = replace(
    PIPELINE,
    job="unmodified torchtitan, with Interleaved1F1B and FSDP,",
    example=paths.FRAMEWORK_TESTS / "on_cpu",
    slow_link=(1, 3),
    prepare=partial(add_framework, "torchtitan"),
)
PATHS = Script(
    job="an unmodified PyTorch all-reduce",
    example=paths.ALL_REDUCE_EXAMPLE,
    paced="Compute time",
    trouble="slow spine",
    repair="spine drained",
    helm_flags=("--set=drivers.linux.enabled=true",),
    limits_spines=True,
)
REDUCTION = Script(
    job="an unmodified PyTorch DDP job",
    example=paths.COLLECTIVES_EXAMPLE,
    paced="Compute time",
    trouble="slow fabric",
    repair="summed in the network",
)
MULTIPATH = replace(
    REDUCTION, trouble="slow spine", repair="sprayed over all paths", limits_spines=True
)
GPU = Script(
    job="a PyTorch DDP job that accumulates gradients through balanced(),",
    example=paths.REBALANCE_EXAMPLE,
    paced="Compute time",
    trouble="slow GPU",
    repair="rebalanced",
)
