"""One file's cells, in memory or on disk."""

import copy
import csv
import difflib
import logging
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import polars as pl
from numpy.typing import NDArray

from worldmodel.errors import InputError

log = logging.getLogger(__name__)
DAMAGED = (OSError, EOFError, ValueError, csv.Error, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def plain(name: str) -> str:
    """A column's name without its letter case, spaces and underscores."""
    return re.sub(r"^'|[\s_]", "", unicodedata.normalize("NFKC", name).casefold())


@contextmanager
def readable(source: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (*DAMAGED, pl.exceptions.PolarsError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"{source}: cannot be read as a table ({cause}). Save it again."
        ) from error


class Sheet:
    """One file's cells, without its empty rows. Those of a lazy frame are read at each use.

    `first_row` is the number that a spreadsheet would show beside the first row of cells, and
    `timing` is known for some formats.
    """

    def __init__(
        self,
        source: str,
        header: list[str],
        cells: pl.DataFrame | pl.LazyFrame,
        first_row: int,
        timing: str | None = None,
    ) -> None:
        self.source, self.header, self.first_row, self.timing = source, header, first_row, timing
        self.is_streamed, self.dtypes = (
            isinstance(cells, pl.LazyFrame),
            cells.collect_schema().dtypes(),
        )
        self.cells = cells.rename({name: f"_{i}" for i, name in enumerate(cells.collect_schema())})
        self.kept: pl.Series | None = None
        """The positions of a lazy frame's rows, if some are left out."""
        kept = self._filled()
        if not kept.any():
            raise InputError(f"{source}: the table is empty. It needs a row for each step.")
        self.rows = np.arange(first_row, first_row + len(kept), dtype=np.uint32)
        if not kept.all():
            log.info("%s: skipped %d empty rows.", source, (~kept).sum())
            self._keep(kept)

    def _filled(self) -> NDArray:
        """Which rows hold anything. Most tables show that all do by their first column."""
        kept = np.False_
        for i, dtype in enumerate(self.dtypes):
            column = self._read(i)
            filled = column.str.contains(r"\S") if dtype == pl.String else column.is_not_null()
            if (kept := kept | filled.fill_null(False).to_numpy()).all():
                break
        return np.asarray(kept)

    def _keep(self, kept: NDArray) -> None:
        self.rows = self.rows[kept]
        if isinstance(self.cells, pl.DataFrame):
            self.cells = self.cells.filter(kept)
        else:
            self.kept = pl.Series(self.rows - self.first_row)

    def _read(self, position: int) -> pl.Series:
        if isinstance(self.cells, pl.DataFrame):
            return self.cells.to_series(position)
        with readable(self.source):
            column = self.cells.select(f"_{position}").collect().to_series()
        return column if self.kept is None else column.gather(self.kept)

    def whole(self) -> pl.DataFrame:
        return pl.DataFrame([*map(self._read, range(len(self.dtypes)))])

    def where(self, kept: NDArray) -> "Sheet":
        (part := copy.copy(self))._keep(kept)
        return part

    def find(self, name: str) -> list[int]:
        """The positions of columns with this name, or failing that, with another spelling."""
        exact = [i for i, own in enumerate(self.header) if own == name]
        return exact or [i for i, own in enumerate(self.header) if plain(own) == plain(name)]

    def position(self, name: str) -> int:
        found = self.find(name)
        if len(found) > 1:
            raise InputError(f"{self.source}: {len(found)} columns are named {name!r}. Rename one.")
        if not found:
            close = difflib.get_close_matches(name, self.header, n=1)
            listed = ", ".join(self.header[:40]) + (", ..." if len(self.header) > 40 else "")
            hint = f"Did you mean {close[0]!r}?" if close else f"Its columns are: {listed[:600]}."
            raise InputError(f"{self.source}: no column {name!r}. {hint}")
        return found[0]

    def column(self, name: str) -> pl.Series:
        column = self._read(self.position(name)).rename(name)
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
            raise InputError(f"{self.source}, column {name!r}: each cell must hold a single value.")
        return column
