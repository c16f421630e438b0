"""What must outlast the agent's process. Like the routes, it ends with the node's boot."""

import logging
import os
import time
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter

log = logging.getLogger(__name__)
T = TypeVar("T")


class StateFile(Generic[T]):
    def __init__(self, path: Path, form: TypeAdapter[T]) -> None:
        self._path, self._form = path, form

    def read(self) -> T | None:
        try:
            return self._form.validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            log.warning("Ignoring %s: %s", self._path, error)
            return None

    def write(self, value: T, age_s: float = 0.0) -> None:
        draft = self._path.with_suffix(".draft")
        draft.touch(mode=0o600)
        draft.write_bytes(self._form.dump_json(value))
        os.utime(draft, (time.time() - age_s,) * 2)
        draft.replace(self._path)

    def touch(self) -> None:
        os.utime(self._path)

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    @property
    def age_s(self) -> float:
        return time.time() - self._path.stat().st_mtime
