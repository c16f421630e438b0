"""Gathers the operations under the given paths, and says what was left out."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from paceline.analysis.errors import AnalysisError
from paceline.analysis.files import FileContent, read_file
from paceline.analysis.flight_recorder import FlightDump, timed_operations
from paceline.analysis.store import STORE_FILE, read_store
from paceline.telemetry.nccl.operations import Operations, count, merge

_WORTH_MORE_PROCESSES_BYTES = 32 * 2**20
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Loaded:
    operations: Operations
    notices: list[str]
    dumps: dict[Path, dict[int, FlightDump]]
    """By folder and rank."""


def load(paths: Sequence[Path], progress: Callable[[int, int], None]) -> Loaded:
    """`progress` is told the bytes done and the bytes in all."""
    problems: defaultdict[str, list[Path]] = defaultdict(list)
    sizes = {file: file.stat().st_size for path in paths for file in _files_under(path, problems)}
    total, done = sum(sizes.values()), 0
    parts, skipped, overwritten = [], Counter[str](), 0
    dumps = defaultdict[Path, dict[int, FlightDump]](dict)
    with ExitStack() as stack:
        contents: Iterator[FileContent] = map(_read, sizes)
        if total > _WORTH_MORE_PROCESSES_BYTES and len(sizes) > 1:
            pool = stack.enter_context(ProcessPoolExecutor(min(len(sizes), os.cpu_count() or 1)))
            stack.callback(pool.shutdown, cancel_futures=True)
            contents = pool.map(_read, sizes)
        for file, content in zip(sizes, contents, strict=True):
            parts.append(content.operations)
            skipped += content.skipped
            overwritten += content.overwritten
            if content.dump:
                dumps[file.parent][content.dump.rank] = content.dump
            if content.problem:
                problems[content.problem].append(file)
            progress(done := done + sizes[file], total)

    operations = merge(parts)
    skipped["a repeat of another"] += sum(map(count, parts)) - count(operations)
    if not operations:
        operations = merge(timed_operations(each, folder.name) for folder, each in dumps.items())
    notices = [f"{_names(files)}: {problem}" for problem, files in problems.items()]
    notices += [f"skipped {n:,} line{'s' * (n > 1)}: {why}" for why, n in (+skipped).items()]
    if overwritten:
        notices.append(
            f"Inspector lost {overwritten:,} records, since its ring filled between dumps"
        )
    if not (operations or dumps):
        reasons = "".join(f"\n  {notice}" for notice in notices) or " There are no files."
        raise AnalysisError(
            "found no NCCL Inspector record. It writes .log or .prom files to the folder "
            f"in NCCL_INSPECTOR_DUMP_DIR.{reasons}"
        )
    return Loaded(operations, notices, dict(dumps))


def _read(file: Path) -> FileContent:
    return FileContent(read_store(file)) if file.name == STORE_FILE else read_file(file)


def _files_under(path: Path, problems: defaultdict[str, list[Path]]) -> Iterator[Path]:
    if not path.exists():
        raise AnalysisError(f"there is no file or folder {path}")
    if not path.is_dir():
        yield path.resolve()
        return

    def unlisted(error: OSError) -> None:
        problems[f"could not be listed ({error.strerror})"].append(Path(error.filename))

    seen = set()  # links may lead in a circle
    for folder, subfolders, names in os.walk(path, onerror=unlisted, followlinks=True):
        subfolders.sort()
        if (real := Path(folder).resolve()) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        for file in (Path(folder, name) for name in sorted(names)):
            if file.is_file():
                yield file.resolve()
            else:
                problems["not a regular file"].append(file)


def _names(files: list[Path]) -> str:
    more = f" and {len(files) - _NAMES_SHOWN} more" if len(files) > _NAMES_SHOWN else ""
    return ", ".join(file.name for file in files[:_NAMES_SHOWN]) + more
