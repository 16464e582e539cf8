"""The commands that write one file: `init`, `recommend` and `export`."""

import logging
import os
from pathlib import Path

import polars as pl

from worldmodel.errors import InputError
from worldmodel.logs.annotations import as_text
from worldmodel.logs.files import read_table
from worldmodel.pipeline.folder import atomically, refuse_existing
from worldmodel.pipeline.proposal import propose

log = logging.getLogger(__name__)


def check_table_name(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"{path}: end the file's name with .csv or .parquet.")
    refuse_existing(path, overwrite)


def write_table(table: pl.DataFrame, path: Path) -> None:
    with atomically(path) as partial:
        (as_text(table).write_csv if path.suffix.lower() == ".csv" else table.write_parquet)(
            partial
        )
    log.info("Wrote %s rows to %s", f"{len(table):,}", path)


def init(pattern: str, path: Path, overwrite: bool, decimal: str | None) -> None:
    refuse_existing(path, overwrite)
    text = propose(
        read_table(pattern, [], decimal), os.path.relpath(pattern, path.resolve().parent)
    )
    text += f'  decimal: "{decimal}"\n' if decimal else ""
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")
    todo = "Complete the lines marked FILL IN" if "FILL IN" in text else "Read it through"
    log.info("Wrote %s. %s, then run: worldmodel check %s", path, todo, path)


def recommend(folder: Path, table: str, path: Path, overwrite: bool, seed: int) -> None:
    from worldmodel.saved import open_run

    check_table_name(path, overwrite)
    write_table(open_run(folder).recommend(table, seed), path)


def export(folder: Path, path: Path, overwrite: bool) -> None:
    from worldmodel.export import to_onnx
    from worldmodel.saved import open_run

    refuse_existing(path, overwrite)
    graph = to_onnx(open_run(folder).policy)
    with atomically(path) as partial:
        partial.write_bytes(graph)
    log.info("Wrote %s", path)
