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


class PacedStage(PipelineStage):
    operation_ms = 20.0

    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        with _lasting(self.operation_ms):
            return super().forward_one_chunk(*args, **kwargs)

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> None:
        with _lasting(self.operation_ms * (2 if kwargs.get("full_backward", True) else 1)):
            super().backward_one_chunk(*args, **kwargs)

    def backward_weight_one_chunk(self, *args: Any, **kwargs: Any) -> None:
        with _lasting(self.operation_ms):
            super().backward_weight_one_chunk(*args, **kwargs)


@contextmanager
def _lasting(ms: float) -> Iterator[None]:
    end = time.perf_counter() + ms / 1000 * _slowdown()
    yield
    time.sleep(max(0.0, end - time.perf_counter()))


def _slowdown() -> float:
    try:
        return float(Path(tempfile.gettempdir(), "slowdown").read_text())
    except (OSError, ValueError):
        return 1.0
