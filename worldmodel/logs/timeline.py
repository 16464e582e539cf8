"""The table's rows in order, and the decisions that its timing makes of them."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from worldmodel.errors import InputError
from worldmodel.logs.config import DataConfig
from worldmodel.logs.table import Table


def _numbered(ids: pl.Series) -> NDArray:
    """Each id's rank, whatever the order of the rows. Shorter first, so that 9 precedes 10."""
    distinct = ids.unique().to_frame("id").sort(pl.col("id").str.len_chars(), "id")["id"]
    return ids.replace_strict(distinct, np.arange(len(distinct))).to_numpy()


@dataclass(frozen=True)
class Timeline:
    """Indices of table rows for N decisions in E episodes. -1 stands for no row."""

    seen: NDArray
    """[N] The row that was observed before deciding."""
    acted: NDArray
    """[N] The row that holds the action and its reward."""
    following: NDArray
    """[N] The row that was observed next."""
    offsets: NDArray
    """[E + 1]"""
    episode: NDArray
    """[rows] The episode of each table row, counting those that are left out."""
    group: NDArray
    """[E]"""
    time: NDArray | None
    """[rows]"""

    @classmethod
    def of(cls, table: Table, config: DataConfig) -> "Timeline":
        ids = table.ids(config.episode)
        episode = _numbered(ids)
        time = table.time(config.time, ids, config.time_format).to_numpy() if config.time else None
        order = np.lexsort([episode] if time is None else [time, episode])
        before, after = order[:-1], order[1:]
        continues = episode[before] == episode[after]

        if config.time and time is not None:
            for i in np.flatnonzero(continues & (time[before] == time[after]))[:1]:
                problem = (
                    f"repeats the time step of row {table.place(before[i])[1]} in episode "
                    f"{ids[int(after[i])]!r}. Keep one row for each episode and time."
                )
                table.fail(config.time, after[i], problem)
        group = _numbered(table.ids(config.group)) if config.group else episode
        for i in np.flatnonzero(continues & (group[before] != group[after]))[:1]:
            problem = f"is a second group for episode {ids[int(after[i])]!r}. Ids must be unique."
            table.fail(config.group or config.episode, after[i], problem)

        if config.timing == "same_window":
            seen, acted, following = before[continues], after[continues], after[continues]
        else:
            seen, acted, following = order, order, np.append(np.where(continues, after, -1), -1)
        if not len(seen):
            raise InputError(
                f"{table.source}: every episode has one row, which same_window timing cannot "
                "make a decision from. Check data.episode and data.timing."
            )
        starts = np.flatnonzero(np.diff(episode[seen], prepend=-1))
        offsets = np.append(starts, len(seen))
        return cls(seen, acted, following, offsets, episode, group[seen[starts]], time)

    @property
    def first(self) -> NDArray:
        """[E] The first decision of each episode."""
        return self.offsets[:-1]

    @property
    def last(self) -> NDArray:
        return self.offsets[1:] - 1

    @property
    def lengths(self) -> NDArray:
        return np.diff(self.offsets)

    def per_episode(self, column: pl.Series, expression: pl.Expr) -> pl.Series:
        """[rows] An expression of `pl.first()`, the column, taken within each episode."""
        frame = pl.DataFrame({"cell": column, "episode": self.episode})
        return frame.select(expression.over("episode")).to_series().rename(column.name)

    def constant(self, column: pl.Series) -> tuple[pl.Series, pl.Series]:
        """[rows] Each episode's first value in the column, and which cells differ from it."""
        first = self.per_episode(column, pl.first().drop_nulls().first())
        if column.dtype == pl.String:
            return first, (column.str.to_lowercase() != first.str.to_lowercase()).fill_null(False)
        return first, (column != first).fill_null(False)

    def uneven_steps(self) -> int:
        """Steps whose length in time is under half, or over one and a half times, the median."""
        goes_on = self.following >= 0
        if self.time is None or not goes_on.any():
            return 0
        gaps = self.time[self.following[goes_on]] - self.time[self.seen[goes_on]]
        return int((np.abs(gaps / np.median(gaps) - 1) > 0.5).sum())
