"""Stands in for a GPU by padding each operation to 20 ms. A real job has no use for this file.

Tensors and gradients stay real. A number in the file `slowdown`, in the temporary folder,
multiplies the time, as a throttled GPU would.
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.distributed.pipelining import PipelineStage

OPERATION_S = 0.020


class PacedStage(PipelineStage):
    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with _lasting(operations=1):
            return super().forward_one_chunk(*args, **kwargs)

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> None:
        with _lasting(operations=2 if kwargs.get("full_backward", True) else 1):
            super().backward_one_chunk(*args, **kwargs)

    def backward_weight_one_chunk(self, *args: Any, **kwargs: Any) -> None:
        with _lasting(operations=1):
            super().backward_weight_one_chunk(*args, **kwargs)


@contextmanager
def _lasting(operations: int) -> Iterator[None]:
    end = time.perf_counter() + operations * OPERATION_S * _slowdown()
    yield
    time.sleep(max(0.0, end - time.perf_counter()))


def _slowdown() -> float:
    try:
        return float(Path(tempfile.gettempdir(), "slowdown").read_text())
    except (OSError, ValueError):
        return 1.0
