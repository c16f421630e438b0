"""The Parquet store, and SQL over the same table."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.analysis.errors import AnalysisError
from paceline.analysis.views import bus_factor, communicator_class
from paceline.telemetry.nccl.operations import LogFormat, Operations, Rows, Stream, merge

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

STORE_FILE = "operations.parquet"
FORMAT_VERSION = 1

MOST_ROWS_A_BYTE, _ROWS_ALWAYS_READ = 20, 10**6
_VERSION_KEY = "paceline_format"
_STREAM_COLUMNS, _ROW_COLUMNS = ", ".join(Stream._fields), ", ".join(Rows.COLUMNS)


def write_store(operations: Operations, folder: Path) -> None:
    file = folder.absolute() / STORE_FILE
    if file.exists():
        raise AnalysisError(f"{file} exists. Remove it, or name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(".draft")
    options = (
        f"COMPRESSION zstd, PARQUET_VERSION v2, KV_METADATA {{{_VERSION_KEY}: '{FORMAT_VERSION}'}}"
    )
    try:
        with _database(f"cannot write {file}") as database:
            _define_table(database, operations)
            database.execute(f"COPY operations TO ? (FORMAT parquet, {options})", [str(draft)])
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def read_store(file: Path) -> Operations:
    # DuckDB would take the path for a pattern, and a folder named `a=b` for a column.
    with file.open("rb") as opened, _database(f"{file} is not a Paceline store") as database:
        path = [f"/dev/fd/{opened.fileno()}"]
        keys = database.execute("SELECT key, value FROM parquet_kv_metadata(?)", path).fetchall()
        version = dict(keys).get(_VERSION_KEY.encode(), b"none").decode(errors="replace")
        if version != str(FORMAT_VERSION):
            raise AnalysisError(
                f"{file} has format version {version}, and this release reads {FORMAT_VERSION}"
            )
        counted = database.execute("SELECT num_rows FROM parquet_file_metadata(?)", path).fetchall()
        if counted[0][0] > _ROWS_ALWAYS_READ + MOST_ROWS_A_BYTE * file.stat().st_size:
            raise AnalysisError(f"{file} unpacks to more than {MOST_ROWS_A_BYTE} rows a byte")
        named = f"SELECT DISTINCT stream, {_STREAM_COLUMNS} FROM read_parquet(?)"
        streams = database.execute(named, path).fetchall()
        timed = f"SELECT stream, {_ROW_COLUMNS} FROM read_parquet(?)"
        columns = database.execute(timed, path).fetchnumpy()

    numbers = np.asarray(columns.pop("stream"))
    order = np.argsort(numbers, kind="stable")
    numbers, rows = numbers[order], Rows(np.array([np.asarray(c)[order] for c in columns.values()]))
    return merge(
        {
            Stream._make([*fields, LogFormat(source)]): rows[
                slice(*np.searchsorted(numbers, [number, number + 1]))
            ]
        }
        for number, *fields, source in streams
    )


def query(operations: Operations, sql: str) -> tuple[list[str], list[tuple[Any, ...]]]:
    """The names of the result's columns, and its rows."""
    with _database("the query failed") as database:
        _define_table(database, operations)
        result = database.execute(sql)
        return [column[0] for column in result.description or ()], result.fetchall()


@contextmanager
def _database(failure: str) -> Iterator["DuckDBPyConnection"]:
    import duckdb  # only here, since it takes a while to load

    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            database.execute("SET enable_progress_bar = false")
            yield database
    except duckdb.Error as error:
        raise AnalysisError(f"{failure}: {error}") from None


def _define_table(database: "DuckDBPyConnection", operations: Operations) -> None:
    """Names go in as parameters, so that no hostname is ever read as SQL."""
    columns = dict(zip(Stream._fields, map(list, zip(*operations, strict=True)), strict=True))
    columns["source"] = list(map(str, columns["source"]))
    columns["stream"] = list(range(len(operations)))
    columns["class"] = [communicator_class(stream.ranks, stream.nodes) for stream in operations]
    columns["bus_factor"] = [bus_factor(stream.operation, stream.ranks) for stream in operations]
    selected = ", ".join(f"unnest(?) AS {name}" for name in columns)
    database.execute(f"CREATE TABLE streams AS SELECT {selected}", list(columns.values()))

    table = np.concatenate([rows.table for rows in operations.values()], axis=1)
    numbers = np.repeat(np.arange(len(operations)), list(map(len, operations.values())))
    database.register("timings", {"stream": numbers, **dict(zip(Rows.COLUMNS, table, strict=True))})
    database.execute(
        f"CREATE VIEW operations AS SELECT {_STREAM_COLUMNS}, class, {_ROW_COLUMNS}, "
        "(bus_factor * size_bytes / nullif(duration_us, 0) / 1000)::FLOAT AS bus_gbs, stream "
        "FROM timings JOIN streams USING (stream)"
    )
