"""Read files and frames into a `Table`. Text stays text until a column's role is known."""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from worldmodel.errors import InputError
from worldmodel.logs import arrays, limits, text_files
from worldmodel.logs.cells import to_series
from worldmodel.logs.sheets import Sheet, readable
from worldmodel.logs.table import Table

PARQUET, ARRAYS = (".parquet", ".pq"), (".npz", ".h5", ".hdf5")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
KNOWN = (*PARQUET, *ARRAYS, *WORKBOOKS, *text_files.UNPACK, ".zip", ".csv", ".tsv", ".txt", ".dat")


def find_files(pattern: str) -> list[Path]:
    """A file, the tables in a folder, or whatever a glob matches."""
    path = Path(pattern)
    if path.is_dir():
        # Minari and MEDS keep their rows in `data`, beside tables of another kind.
        inside = (path / "data" if (path / "data").is_dir() else path).rglob("*")
        found = [p for p in inside if p.suffix.lower() in KNOWN and p.name[0] not in ".~"]
    else:
        found = [path] if path.exists() else [*map(Path, glob.glob(pattern, recursive=True))]  # noqa: PTH207
    if not found:
        raise InputError(f"{pattern}: no such file. Paths in a config start from its own folder.")
    return sorted(found)


def read_table(pattern: str, wanted: list[str], decimal: str | None = None) -> Table:
    """`wanted` names help to find the header."""
    paths = find_files(pattern)
    cells = sum(_cells_in(path) for path in paths if path.suffix.lower() in PARQUET)
    sheets = (_read(path, wanted, cells > limits.STREAMED_CELLS) for path in paths)
    return Table([sheet for own in sheets for sheet in own], decimal)


def from_frame(frame: Any, decimal: str | None = None) -> Table:
    """A pandas or polars frame, D4RL-style arrays or a Minari data set. Rows count from 1."""
    if hasattr(frame, "iterate_episodes"):
        keys = arrays.MINARI_KEYS
        episodes = ({key: getattr(own, key) for key in keys} for own in frame.iterate_episodes())
        return Table([arrays.episodes_sheet("the data set", episodes)], decimal)
    if isinstance(frame, Mapping):
        return Table([arrays.flat_sheet("the arrays", frame)], decimal)
    cells = pl.DataFrame([to_series(str(i), frame[name]) for i, name in enumerate(frame.columns)])
    return Table([Sheet("the data frame", list(map(str, frame.columns)), cells, 1)], decimal)


def _cells_in(path: Path) -> int:
    with readable(path):
        cells = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        return cells.select(pl.len()).collect().item() * len(cells.collect_schema())


def _read(path: Path, wanted: list[str], streamed: bool) -> list[Sheet]:
    suffix = path.suffix.lower()
    with readable(path):
        if suffix in PARQUET:
            cells = pl.scan_parquet(path, glob=False, hive_partitioning=False)
            header = cells.collect_schema().names()
            return [Sheet(str(path), header, cells if streamed else cells.collect(), first_row=1)]
        if suffix in ARRAYS:
            return [arrays.read_arrays(path)]
        read = text_files.read_workbook if suffix in WORKBOOKS else text_files.read_text
        return read(path, wanted)
