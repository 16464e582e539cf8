"""The table's rows in order, and the decisions that its timing makes of them."""

import logging
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from worldmodel.errors import InputError
from worldmodel.logs import cells, times, zones
from worldmodel.logs.config import DataConfig
from worldmodel.logs.table import Table

log = logging.getLogger(__name__)


def numbered(ids: pl.Series) -> NDArray:
    """Each id's rank, whatever the order of the rows. Shorter first, so that 9 precedes 10."""
    lengths, runs = ids.rle().struct.unnest()
    runs = runs.cast(pl.String)
    distinct = runs.unique().to_frame("id").sort(pl.col("id").str.len_chars(), "id")["id"]
    return (
        runs.replace_strict(distinct, np.arange(len(distinct), dtype=np.int32))
        .to_numpy()
        .repeat(lengths.to_numpy())
    )


def read_times(
    table: Table, config: DataConfig, ids: pl.Series, stream: NDArray, measured: bool
) -> tuple[NDArray, bool]:
    """Each row's time, and whether it is a date. A `stream` has at most one row at a time."""
    name = config.time
    assert name
    time = table.time(name, ids, config.time_format, measured).to_numpy()
    if not table.is_dated(name, config.time_format):
        return time, False
    raw = table.raw(name)
    has_offset = getattr(raw.dtype, "time_zone", None) or (
        raw.dtype == pl.String and raw.str.contains(times.OFFSET).any()
    )
    if config.time_zone and not has_offset:
        time = zones.universal(time, stream, config.time_zone)
        problem = (
            f"is skipped by the clocks of {config.time_zone}, or is in their repeated hour while "
            "the rows are out of order. Export the times in UTC."
        )
        table.refuse(name, np.isnan(time), problem)
    elif not has_offset:
        time, zone = zones.mended(time, stream)
        if zone:
            log.info("%s: read as local time, with daylight saving as in %s.", table.source, zone)
    return time, True


def _runs(file: NDArray, time: NDArray | None) -> NDArray:
    """Files whose times all overlap are separate runs. Others are parts of one series."""
    if time is None:
        return file
    spans = pl.DataFrame({"file": file, "time": time}).group_by("file")
    overlap = spans.min()["time"].to_numpy().max() < spans.max()["time"].to_numpy().min()
    return file * overlap


def _unbroken(
    table: Table,
    config: DataConfig,
    time: NDArray | None,
    before: NDArray,
    after: NDArray,
    continues: NDArray,
) -> NDArray:
    """A series is cut at each gap in time, and after each missing action."""
    recorded = [cells.text(table.raw(name)).is_not_null().to_numpy() for name in config.actions]
    whole = np.all(recorded, axis=0)[before]
    if time is None or not continues.any():
        return whole
    steps = time[after] - time[before]
    return whole & (steps <= config.gap * np.median(steps[continues]))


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
        ids = table.keys(config.episode) if config.episode is not None else table.files()
        episode, time = numbered(ids), None

        def named(row: int) -> str:
            return repr(str(ids[int(row)]))

        if config.time:
            time, _ = read_times(table, config, ids, episode, measured=config.episode is None)
        episode = episode if config.episode is not None else _runs(episode, time)
        order = np.lexsort([episode] if time is None else [time, episode]).astype(np.int32)
        before, after = order[:-1], order[1:]
        continues = episode[before] == episode[after]

        if config.time and time is not None:
            for i in np.flatnonzero(continues & (time[before] == time[after]))[:1]:
                problem = f"repeats the time step of row {table.place(before[i])[1]}" + (
                    f" in episode {named(after[i])}. Keep one row for each episode and time."
                    if config.episode is not None
                    else ". Keep one row for each time, or name the column in data.episode."
                )
                if table.is_dated(config.time, config.time_format):
                    problem += (
                        " If the clocks went back, put the rows in the order they were logged."
                    )
                table.fail(config.time, after[i], problem)
        if config.episode is None:
            continues &= _unbroken(table, config, time, before, after, continues)
            episode = np.append(0, np.cumsum(~continues))[np.argsort(order)]
        group = numbered(table.keys(config.group)) if config.group else episode
        for i in np.flatnonzero(continues & (group[before] != group[after]))[:1]:
            problem = f"is a second group for episode {named(after[i])}. Ids must be unique."
            table.fail(config.group or "", after[i], problem)

        if config.timing == "same_window":
            seen, acted, following = before[continues], *[after[continues]] * 2
        else:
            seen, acted, following = (
                order,
                order,
                np.append(np.where(continues, after, -1), np.int32(-1)),
            )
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

    @property
    def earlier(self) -> NDArray:
        """[N] The row that holds the action before each decision."""
        rows, first = np.roll(self.acted, 1), self.seen[self.first]
        rows[self.first] = np.where(first == self.acted[self.first], -1, first)
        return rows

    @property
    def intervals(self) -> NDArray:
        """The time from each observation to the next."""
        goes_on = self.following >= 0
        if self.time is None:
            return np.zeros(0)
        return self.time[self.following[goes_on]] - self.time[self.seen[goes_on]]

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
        gaps = self.intervals
        return int((np.abs(gaps / np.median(gaps) - 1) > 0.5).sum()) if len(gaps) else 0
