"""Finds what there is to replay under the given paths."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from paceline.analysis.errors import AnalysisError
from paceline.analysis.load import Loaded
from paceline.analysis.replay.logs import as_recording
from paceline.analysis.unpacking import open_unpacked
from paceline.recording import entries, format_v1
from paceline.recording.archive import job_of_segment


@dataclass(frozen=True)
class Source:
    name: str
    entries: Iterator[format_v1.Entry]


def find_sources(
    paths: Sequence[Path], load: Callable[[list[Path]], Loaded], notices: list[str]
) -> list[Source]:
    """One for each recording. A path that holds none is taken for Inspector's logs of one job."""
    recordings: dict[object, list[Path]] = {}
    logs = []
    for path in paths:
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        found = [file for file in files if file.is_file() and _is_recording(file)]
        for file in found:
            job = job_of_segment(file.name)
            recordings.setdefault((file.parent, job) if job else file, []).append(file)
        if not found:
            logs.append(path)
        elif others := sum(file.is_file() for file in files) - len(found):
            notices.append(f"{path}: passed over {others} of its files, which are no recordings")

    sources = [Source(str(files[0]), _read(files, notices)) for files in recordings.values()]
    if logs:
        try:
            loaded = load(logs)
        except AnalysisError as error:
            either = str(error).replace("found no ", "found no recording, and no ", 1)
            raise AnalysisError(either) from None
        notices += loaded.notices
        sources.append(Source(str(logs[0]), as_recording(loaded.operations, "logs", notices)))
    return sources


def _read(files: list[Path], notices: list[str]) -> Iterator[format_v1.Entry]:
    """What comes before any damage is kept."""
    turned = False
    for file in files:
        try:
            with open_unpacked(file) as lines:
                for entry in entries.read(lines):
                    turned = turned or isinstance(entry, format_v1.Turn)
                    yield entry
        except entries.RecordingError as error:
            if not turned:
                raise
            notices.append(f"{file}: {error}. What comes before that is replayed")


def _is_recording(file: Path) -> bool:
    try:
        with open_unpacked(file) as lines:
            return entries.opens_recording(lines.readline(256))
    except (OSError, EOFError, zlib.error):
        return False
