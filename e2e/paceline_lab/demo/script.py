"""What differs between the demo's scenarios, apart from their faults."""

from dataclasses import dataclass
from pathlib import Path

from paceline_lab import paths

SLOW_FABRIC_MEGABITS = 200


@dataclass(frozen=True, kw_only=True)
class Script:
    job: str
    example: Path
    paced: str
    trouble: str
    repair: str
    helm_flags: tuple[str, ...] = ()


PIPELINE = Script(
    job="a four-stage PyTorch pipeline",
    example=paths.EXAMPLE,
    paced="Stage time",
    trouble="slow link",
    repair="re-planned",
)
PATHS = Script(
    job="an unmodified PyTorch all-reduce",
    example=paths.ALL_REDUCE_EXAMPLE,
    paced="Compute time",
    trouble="slow spine",
    repair="spine drained",
    helm_flags=("--set=drivers.linux.enabled=true",),
)
REDUCTION = Script(
    job="a PyTorch DDP job",
    example=paths.REDUCTION_EXAMPLE,
    paced="Compute time",
    trouble="slow fabric",
    repair="summed in the network",
)
