"""Cells as people write them, read strictly. A cell that cannot be read is never guessed at."""

import math
from typing import Any

import numpy as np
import polars as pl

BLANK = ["", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"]
NO_NUMBER = ["none", "-", "--", "\u2013", "\u2014", "?", ".", "bad", "bad input", "no data"]
NO_NUMBER += ["i/o timeout", "comm fail", "calc failed", "scan off", "shutdown", "pt created"]
"""Missing among numbers, as a historian's status words are. Among words they may be categories."""
TRUTH = {
    **dict.fromkeys(["true", "t", "yes", "y"], 1.0),
    **dict.fromkeys(["false", "f", "no", "n"], 0.0),
}
SPACES = "[ \u00a0\u202f']"


def to_series(name: str, values: Any) -> pl.Series:
    """A column from a list, an array, a tensor, or a pandas or polars series."""
    if isinstance(values, pl.Series):
        return values.rename(name)
    array = np.atleast_1d(np.asarray(values))
    if array.dtype != object:
        return pl.Series(name, array)
    # Mixed cells go through their text, in which None, NaN and pandas' NA are all known words.
    return pl.Series(name, array.astype(str)).set(pl.Series(np.equal(array, np.array(None))), None)


def text(column: pl.Series) -> pl.Series:
    """Trimmed text, null where blank. A whole number is spelled alike whatever its type."""
    if column.dtype.is_integer():
        return column.cast(pl.String)
    if column.dtype.is_float():
        column = column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    trimmed = column.cast(pl.String).str.strip_chars().str.normalize("NFC")
    return trimmed.set(trimmed.str.to_lowercase().is_in(BLANK).fill_null(False), None)


def numbers(column: pl.Series, decimal: str = ".") -> tuple[pl.Series, pl.Series]:
    """The column as Float64, and a mask of the cells that hold something but no finite number."""
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        values, bad = column.cast(pl.Float64), pl.Series([False]).new_from_index(0, len(column))
        if not math.isfinite(values.sum()):
            values, bad = values.fill_nan(None), values.is_infinite().fill_null(False)
        if column.dtype == pl.Float32:
            # Widening turns 0.08 into 0.0799999982, which would fall on the wrong side of an edge.
            values = values.round_sig_figs(7)
        return values, bad
    values = column.cast(pl.String).cast(pl.Float64, strict=False)
    if decimal == "." and values.null_count() == column.null_count():
        return numbers(values)

    cells = text(column).str.to_lowercase().str.replace("\u2212", "-")
    cells = cells.set(cells.is_in(NO_NUMBER).fill_null(False), None)
    thousands = f"(?:[{',' if decimal == '.' else '.'}]|{SPACES})"
    grouped = cells.str.contains(
        rf"^[+-]?[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+(?:[{decimal}]\d*)?$"
    )
    plain = cells.str.replace_all(thousands, "").zip_with(grouped.fill_null(False), cells)
    if decimal == ",":
        plain = plain.str.replace_many({".": "?", ",": "."})
    values = plain.cast(pl.Float64, strict=False)
    if values.drop_nulls().is_in([0.0, 1.0]).all():
        values = values.fill_null(
            cells.replace_strict(TRUTH, default=None, return_dtype=pl.Float64)
        )
    return values, cells.is_not_null() & ~values.is_finite().fill_null(False)
