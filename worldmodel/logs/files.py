"""Read CSV and Parquet files into a `Table`. Text stays text until a column's role is known."""

import csv
import glob
import gzip
import logging
import re
from pathlib import Path
from typing import Any

import charset_normalizer
import polars as pl

from worldmodel.errors import InputError
from worldmodel.logs.cells import to_series
from worldmodel.logs.table import Sheet, Table, plain

log = logging.getLogger(__name__)
LINES_ABOVE_HEADER = 50
BETWEEN_CELLS = re.compile(r'[,;|\t"]')


def read_table(pattern: str, wanted: list[str], decimal: str | None = None) -> Table:
    """A file, or every file that a glob matches. `wanted` names help to find the header."""
    paths = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    if not paths:
        raise InputError(f"{pattern}: no such file. Paths in a config start from its own folder.")
    return Table([_read(Path(path), wanted) for path in paths], decimal)


def from_frame(frame: Any, decimal: str | None = None) -> Table:
    """A pandas or polars frame. Rows are numbered from 1."""
    cells = pl.DataFrame([to_series(str(i), frame[name]) for i, name in enumerate(frame.columns)])
    return Table([Sheet("the data frame", list(map(str, frame.columns)), cells, 1)], decimal)


def _read(path: Path, wanted: list[str]) -> Sheet:
    try:
        if path.suffix.lower() not in (".parquet", ".pq"):
            return _read_text(path, wanted)
        cells = pl.read_parquet(path, glob=False)
        return Sheet(str(path), cells.columns, cells, first_row=1)
    except (OSError, EOFError, csv.Error, pl.exceptions.PolarsError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path}: cannot be read as a table ({cause}). Save it again.") from error


def _read_text(path: Path, wanted: list[str]) -> Sheet:
    raw = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    decoded = charset_normalizer.from_bytes(
        raw, threshold=1.0, cp_isolation=["utf_8", "utf_16", "cp1252"]
    ).best()
    if decoded is None or "\0" in (content := str(decoded)):
        raise InputError(f"{path}: not a text table. Save it as CSV (UTF-8) or Parquet.")
    if not content.strip():
        raise InputError(f"{path}: the file is empty. It needs a header and a row for each step.")

    lines = re.sub(r"\r+\n?", "\n", content).split("\n", LINES_ABOVE_HEADER)
    names = {plain(part) for name in wanted for part in BETWEEN_CELLS.split(name)}
    top = (map(plain, BETWEEN_CELLS.split(line)) for line in lines[:LINES_ABOVE_HEADER])
    matches = [len(names.intersection(parts)) for parts in top]
    above = matches.index(max(matches))
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t", ";", "|", ","]
    separator = sniffer.sniff(lines[above], "".join(sniffer.preferred)).delimiter
    if above or separator != "," or decoded.encoding != "utf_8":
        note = "%s: read as %s, separated by %r, with the header in row %d."
        log.info(note, path, decoded.encoding, separator, above + 1)

    header = next(csv.reader([lines[above]], delimiter=separator, skipinitialspace=True))
    body = "\n".join([separator * len(header), *lines[above + 1 :]]).encode()
    # The spare last column catches rows with more cells than the header has names.
    cells = pl.read_csv(
        body, separator=separator, has_header=False, infer_schema=False, truncate_ragged_lines=True
    )[1:]
    if len(extra := (cells[:, -1].str.strip_chars().str.len_bytes() > 0).arg_true()):
        raise InputError(
            f"{path}, row {above + 2 + extra[0]}: more cells than the header's {len(header)}. "
            f"Put quotes around any cell that contains {separator!r}."
        )
    return Sheet(str(path), header, cells[:, :-1], first_row=above + 2)
