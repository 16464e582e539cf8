"""Columns by name and type, with errors that point at the file, column and row."""

import copy
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

import numpy as np
import polars as pl
from numpy.typing import NDArray

from worldmodel.errors import InputError
from worldmodel.logs import cells, times
from worldmodel.logs.sheets import Sheet

log = logging.getLogger(__name__)
COMMA_ONLY, POINT_ONLY = (
    rf"^[+-]?(?:\d*[{mark}](?:\d{{1,2}}|\d{{4,}})|(?:0|\d{{4,}}|\d+(?:[{other}]\d{{3}})+)[{mark}]\d+)"
    r"(?:[eE][+-]?\d+)?$"
    for mark, other in (",.", ".,")
)
"""Numbers in which that mark cannot be a thousands separator."""
EITHER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
FILE, ROW = "file", "row"
"""A table without columns of these names has them: each row's file, and its position."""


class Table:
    """The rows of one or more files, in file order."""

    def __init__(self, sheets: list[Sheet], decimal: str | None) -> None:
        self.sheets, self.decimal = sheets, decimal
        self.source = sheets[0].source + (" and the other files" if len(sheets) > 1 else "")
        self.is_streamed = any(sheet.is_streamed for sheet in sheets)
        self.ledger: dict[str, int] = {}
        """Counts of what became of the source's rows, if these are not those rows."""
        self.missing: list[str] = []
        """Further spellings of a missing value."""

    def where(self, kept: NDArray) -> "Table":
        """Some of the rows, which keep their numbers."""
        part, ends = copy.copy(self), np.cumsum([len(sheet.rows) for sheet in self.sheets])
        part.sheets = list(map(Sheet.where, self.sheets, np.split(kept, ends[:-1])))
        return part

    def without_copies(self) -> "Table":
        """Without the rows that repeat an earlier one in every cell, as overlapping exports do."""
        cells = pl.concat([sheet.whole() for sheet in self.sheets], how="diagonal_relaxed")
        part = self.where(cells.select(pl.struct(pl.all()).is_first_distinct())[:, 0].to_numpy())
        part.ledger = self.ledger | {"Repeated rows left out": len(self) - len(part)}
        return part if len(part) < len(self) else self

    def __len__(self) -> int:
        return sum(len(sheet.rows) for sheet in self.sheets)

    def __contains__(self, name: str) -> bool:
        return bool(self.sheets[0].find(name))

    def files(self) -> pl.Series:
        """[rows] Each row's file, named from the folder that holds them all."""
        sources = [sheet.source for sheet in self.sheets]
        folder = os.path.commonpath([Path(source).parent for source in sources])
        names = pl.Series(FILE, [s.removeprefix(folder).lstrip(os.sep) for s in sources])
        return names.gather(np.repeat(np.arange(len(names)), [len(s.rows) for s in self.sheets]))

    def raw(self, name: str) -> pl.Series:
        if name == FILE and name not in self:
            return self.files()
        if name == ROW and name not in self:
            return pl.Series(ROW, np.arange(len(self)))
        parts = [sheet.column(name).to_frame() for sheet in self.sheets]
        column = pl.concat(parts, how="vertical_relaxed", rechunk=False).to_series()
        if self.missing and (column.dtype == pl.String or column.dtype.is_numeric()):
            words = pl.Series(self.missing).str.to_lowercase()
            numbers = cells.numbers(words)[0].drop_nulls().to_list()
            as_word = cells.text(column).str.to_lowercase().is_in(words.to_list())
            as_number = cells.numbers(column, self.decimal or ".")[0].is_in(numbers)
            column = column.set((as_word | as_number).fill_null(False), None)
        return column

    def place(self, row: int) -> tuple[str, int]:
        """The file that a row came from, and its number there."""
        for sheet in self.sheets:
            if row < len(sheet.rows):
                break
            row -= len(sheet.rows)
        return sheet.source, int(sheet.rows[row])

    def fail(self, name: str, row: int, problem: str) -> NoReturn:
        source, number = self.place(row)
        cell = self.raw(name)[int(row)]
        shown = "an empty cell" if cell is None or cell == "" else repr(str(cell)[:60])
        raise InputError(f"{source}, column {name!r}, row {number}: {shown} {problem}")

    def refuse(self, name: str, bad: pl.Series | NDArray, problem: str) -> None:
        """Fail at the first bad row, if there is one."""
        if len(rows := pl.Series(bad).arg_true()):
            more = f" ({len(rows) - 1:,} more rows are like it.)" if len(rows) > 1 else ""
            self.fail(name, rows[0], problem + more)

    def _has_text(self, name: str) -> bool:
        if name in (FILE, ROW) and name not in self:
            return name == FILE
        return any(sheet.dtypes[sheet.position(name)] == pl.String for sheet in self.sheets)

    def settle_decimal(self, names: Iterable[str]) -> None:
        """Decide from these columns whether 1,5 is one and a half, unless the config says."""
        if self.decimal:
            return
        self.decimal = "."
        texts = [name for name in dict.fromkeys(names) if self._has_text(name)]

        def fitting(name: str, pattern: str) -> pl.Series:
            return self.raw(name).str.strip_chars().str.contains(pattern)

        with_commas = [n for n in texts if self.raw(n).str.contains(",", literal=True).any()]
        if not with_commas or any(fitting(name, POINT_ONLY).any() for name in texts):
            return
        if any(fitting(name, COMMA_ONLY).any() for name in with_commas):
            self.decimal = ","
            log.info("%s: read with decimal commas.", self.source)
            return
        for name in with_commas:
            problem = "could be a decimal or thousands. Set data.decimal to '.' or ','."
            self.refuse(name, fitting(name, EITHER), problem)

    def keys(self, name: str) -> pl.Series:
        """Identifiers. Text stays text, so that 007 and 7 differ."""
        column = raw if (raw := self.raw(name)).dtype.is_integer() else cells.text(raw)
        self.refuse(name, column.is_null(), "is no identifier. Every row needs one.")
        return column

    def ids(self, name: str) -> pl.Series:
        """The same, all as text."""
        return self.keys(name).cast(pl.String)

    def numbers(self, name: str, advice: str = "") -> pl.Series:
        values, bad = cells.numbers(self.raw(name), self.decimal or ".")
        self.refuse(name, bad, f"is not a number. Correct it or leave the cell empty{advice}.")
        return values

    def doses(self, name: str) -> pl.Series:
        if not (raw := self.raw(name)).dtype.is_numeric():
            said_none = cells.text(raw).str.to_lowercase() == "none"
            self.refuse(
                name, said_none, "could be no dose or no record. Write 0 or leave it empty."
            )
        return self.numbers(name)

    def values(self, name: str, categorical: bool = False) -> pl.Series:
        """Numbers or categories. Words among mostly numbers are a mistake, not a category."""
        raw = self.raw(name)
        values, bad = cells.numbers(raw, self.decimal or ".")
        if not categorical and not bad.any():
            return values
        words = raw.filter(bad)
        few_numbers = values.drop_nulls().n_unique() < words.n_unique()
        if categorical or (few_numbers and len(words) > values.count()):
            return cells.text(raw)
        return self.numbers(name, "; if the column holds categories, list it in data.categorical")

    def choices(self, name: str, categorical: bool = False) -> pl.Series:
        """As `values`, but words such as yes and none stay the user's own words."""
        if self.raw(name).dtype.is_numeric():
            return self.values(name, categorical)
        words = cells.text(self.raw(name))
        lowered = words.str.to_lowercase()
        own_words = lowered.is_in(["yes", "no", "y", "n", "t", "f", "none"]).any()
        return words if own_words else self.values(name, categorical)

    def is_dated(self, name: str, form: str | None = None) -> bool:
        raw = self.raw(name)
        if raw.dtype.is_temporal() or raw.dtype.is_numeric():
            return raw.dtype.is_temporal()
        values, bad = cells.numbers(raw, self.decimal or ".")
        return form is not None or bad.sum() > values.count()

    def time(
        self, name: str, episode: pl.Series, form: str | None = None, measured: bool = False
    ) -> pl.Series:
        """Numbers as they are, and dates as seconds.

        Unless the time between rows is `measured`, only their order in an episode matters.
        """
        raw = self.raw(name)
        if raw.dtype.is_temporal():
            ticks = raw.cast(pl.Datetime("us")) if raw.dtype == pl.Date else raw
            ticks = (
                ticks.cast(pl.Duration("us"))
                if ticks.dtype != pl.Datetime
                else ticks.dt.epoch("us")
            )
            found = [ticks.to_physical() / 1e6]
        else:
            values, bad = cells.numbers(raw, self.decimal or ".")
            dated = self.is_dated(name, form)
            found = times.readings(cells.text(raw), form) if dated else [values.set(bad, None)]
        first, *others = sorted(found, key=pl.Series.null_count)
        problem = "is not a number or a date. Correct it, or give data.time_format."
        self.refuse(name, first.is_null(), problem)

        def ranks(time: pl.Series) -> pl.Series:
            frame, own = pl.DataFrame({"episode": episode, "time": time}), pl.col("time")
            return frame.select((own - own.min() if measured else own.rank("min")).over("episode"))[
                :, 0
            ]

        for other in (other for other in others if not other.has_nulls()):
            problem = (
                "could be day first or month first, and the steps depend on it. "
                "Give data.time_format, such as '%d/%m/%Y %H:%M'."
            )
            self.refuse(name, ranks(first) != ranks(other), problem)
        return first.cast(pl.Float64)
