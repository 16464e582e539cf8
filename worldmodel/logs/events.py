"""A long table of events becomes steps. No row holds anything from after its own time.

Row k is at the episode's first time plus k steps. Its readings are the last known then. Its rates
and amounts are those of the step that ends there, which is `same_window` timing.
"""

import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from worldmodel.errors import InputError
from worldmodel.logs import cells
from worldmodel.logs.config import DataConfig
from worldmodel.logs.sheets import Sheet, plain
from worldmodel.logs.table import Table
from worldmodel.logs.timeline import numbered, read_times

log = logging.getLogger(__name__)
MOST_STEPS, ROUNDING = 20_000_000, 1e-6
SILENT_STEPS, SILENT_INTERVALS = 5, 20
"""A series has a gap where nothing is logged for this many steps, and usual intervals."""
HAPPENS = "\0"
"""The name of the values of a code that has none, as a death has not. It is 0 before, then 1."""


@dataclass
class Grid:
    """The steps of all episodes, one after another."""

    lengths: NDArray

    @cached_property
    def first(self) -> NDArray:
        return self.lengths.cumsum() - self.lengths

    @cached_property
    def episode(self) -> NDArray:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def step(self) -> NDArray:
        return np.arange(len(self.episode)) - self.first[self.episode]

    def latest(self, episode: NDArray, row: NDArray) -> NDArray:
        """[steps] The last of these sorted events whose `row` in its episode has come, or -1."""
        came = np.flatnonzero(row < self.lengths[episode])
        found = np.full(len(self.episode), -1)
        np.maximum.at(found, self.first[episode[came]] + row[came].clip(min=0), came)
        found = np.maximum.accumulate(found)
        return np.where(np.append(episode, -1)[found] == self.episode, found, -1)

    def total(self, episode: NDArray, row: NDArray, values: NDArray) -> NDArray:
        came = (row > 0) & (row < self.lengths[episode])
        return np.bincount((self.first[episode] + row)[came], values[came], len(self.episode))


@dataclass
class Stream:
    """One code's events in order. Their `position` is in steps from the episode's start."""

    episode: NDArray
    position: NDArray
    values: pl.Series

    @property
    def window(self) -> NDArray:
        """The row whose step holds each. What is done at a row's own time follows that row."""
        return np.floor(self.position + ROUNDING).astype(int) + 1

    def readings(self, grid: Grid, lag: int = 0) -> pl.Series:
        found = grid.latest(self.episode, np.ceil(self.position - ROUNDING).astype(int) + lag)
        return self.values.extend_constant(None, 1).gather(found)

    def amounts(self, grid: Grid) -> NDArray:
        return grid.total(self.episode, self.window, self.values.to_numpy())

    def rates(self, grid: Grid, at_first: float) -> NDArray:
        """The mean over each step."""
        rates, is_first = self.values.to_numpy(), np.diff(self.episode, prepend=-1) != 0
        start = np.ceil(self.position - ROUNDING).astype(int) + 1
        opening = np.append(rates, at_first)[grid.latest(self.episode, start)]
        change = rates - np.where(is_first, at_first, np.roll(rates, 1))
        later = np.where(start > self.window, change * (self.window - self.position), 0.0)
        return opening + grid.total(self.episode, self.window, later)


def _kind(config: DataConfig, name: str) -> str:
    assert config.events
    action = config.actions.get(name)
    if plain(name) in map(plain, config.events.amounts):
        return "amount"
    if plain(name) in map(plain, config.events.rates) or (action and action.is_continuous):
        return "rate"
    if action and action.is_dose:
        raise InputError(
            f"data.events: say whether {name!r} is one of the rates, which hold until changed, "
            "or of the amounts, which add up."
        )
    return "setting" if action else "reading"


def _events_of(
    table: Table, config: DataConfig, name: str, code: pl.Series, partial: bool
) -> tuple[NDArray, pl.Series]:
    """The rows of a code or a column, and their values."""
    events = config.events
    assert events
    own = (code == plain(name)).to_numpy()
    if is_code := own.any():
        column = events.value or ""
    elif name in table:
        own, column = cells.text(table.raw(name)).is_not_null().to_numpy(), name
    elif partial:
        return np.zeros(0, int), pl.Series(dtype=pl.Float64)
    else:
        known = ", ".join(table.ids(events.code or name).unique().sort()[:40])
        raise InputError(
            f"{table.source}: no code or column {name!r}. The codes are: {known[:600]}."
        )
    if not own.any() and not partial:
        raise InputError(f"{table.source}, column {name!r}: it has no values. Leave it out.")
    part = table.where(own)
    is_number = _kind(config, name) in ("rate", "amount")
    values = part.numbers(column) if is_number else part.values(column, name in config.categorical)
    if is_code and cells.text(part.raw(column)).is_null().all():
        values = pl.Series(HAPPENS, np.ones(len(part)))
    if events.quality:
        quality = cells.text(part.raw(events.quality)).str.to_lowercase()
        values = values.set(
            ~quality.is_in([word.lower() for word in events.good]).fill_null(True), None
        )
    return np.flatnonzero(own), values


def to_steps(table: Table, config: DataConfig, others: list[str], partial: bool) -> Table:
    """`others` are the names that only the reward, the outcome or a cost reads.

    A `partial` table, such as one patient's, need not have every code.
    """
    events = config.events
    assert events
    assert config.time
    names = list({plain(n): n for n in [*others, *config.roles, *config.actions]}.values())
    names += [name for name in (config.terminated, config.propensity) if name]
    table.settle_decimal([events.value] if events.value else names)
    code = pl.Series([""] * len(table))
    if events.code:
        words = table.ids(events.code)
        code = words.replace_strict({word: plain(word) for word in words.unique()})
    ids = (
        table.ids(config.episode) if config.episode is not None else pl.Series(["all"] * len(table))
    )
    episode, time = numbered(ids), np.full(len(table), -np.inf)
    # An event with no time, such as a birth date in MEDS, is known from the start.
    timed = cells.text(table.raw(config.time)).is_not_null().to_numpy()
    stream = episode * len(table) + numbered(code)
    time[timed], is_dated = read_times(
        table.where(timed), config, ids.filter(timed), stream[timed], True
    )
    step = events.length(is_dated)

    if events.code and (unused := sorted(set(code.unique()) - set(map(plain, names)))):
        log.info("%s: these codes are not used: %s", table.source, ", ".join(unused[:20]))
    found = {name: _events_of(table, config, name, code, partial) for name in names}
    spanned = np.concatenate([found[name][0] for name in (*config.roles, *config.actions)])
    spanned = spanned[timed[spanned]]
    start, end = np.full(episode.max() + 1, np.inf), np.full(episode.max() + 1, -np.inf)
    np.minimum.at(start, episode[spanned], time[spanned])
    np.maximum.at(end, episode[spanned], time[spanned])
    lengths = np.where(end < start, 0, np.floor((end - start) / step + ROUNDING) + 2)
    if not 0 < lengths.sum() <= MOST_STEPS:
        raise InputError(
            f"{table.source}: data.events.step would make {lengths.sum():,.0f} steps, and the "
            f"limit is {MOST_STEPS:,}. Lengthen it, or look for a wrong date."
        )
    grid, columns = Grid(lengths.astype(int)), {}
    position = ((time - start[episode]) / step).clip(min=-2)
    for name, (rows, values) in found.items():
        ordered = pl.DataFrame({"e": episode[rows], "p": position[rows], "v": values}).sort(
            "e", "p", "v"
        )
        own = Stream(ordered["e"].to_numpy(), ordered["p"].to_numpy(), ordered["v"])
        columns[name] = _column(config, name, own, grid, values.name == HAPPENS)

    one_row = np.unique(episode, return_index=True)[1][grid.episode]
    for name in (n for n in (config.episode, config.group) if n is not None):
        columns[name] = table.ids(name).gather(one_row)
    stamps = pl.Series(start[grid.episode] + grid.step * step)
    columns[config.time] = (
        (stamps * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us")) if is_dated else stamps
    )
    frame, used = (
        pl.DataFrame(columns),
        np.unique(np.concatenate([rows for rows, _ in found.values()])),
    )
    heard = (
        np.ones(len(frame), bool) if config.episode is not None else _heard(position[spanned], grid)
    )
    steps = Table([Sheet(f"{table.source}, as steps", frame.columns, frame.filter(heard), 1)], ".")
    steps.ledger = table.ledger | {
        "Events": len(table),
        "  of codes that are not used": len(table) - len(used),
        "  in episodes with no readings": int((lengths[episode[used]] == 0).sum()),
        "  with a blank or bad value": sum(values.null_count() for _, values in found.values()),
        "Steps left out, in gaps": int((~heard).sum()),
    }
    return steps


def _column(config: DataConfig, name: str, own: Stream, grid: Grid, happens: bool) -> pl.Series:
    kind = _kind(config, name)
    if kind in ("rate", "amount"):
        at_first = 0.0 if config.episode is not None else np.nan
        values = own.amounts(grid) if kind == "amount" else own.rates(grid, at_first)
        # Sums in another order must not move a dose across the edge of a bin.
        return pl.Series(np.where(grid.step > 0, values, np.nan), nan_to_null=True).round_sig_figs(
            10
        )
    if name not in config.roles and name not in config.actions:
        # An outcome may be logged long after the last reading. Nothing sees it.
        own.position = np.minimum(own.position, grid.lengths[own.episode] - 1)
    column = own.readings(grid, lag=kind == "setting")
    return column.fill_null(0) if happens else column


def _heard(position: NDArray, grid: Grid) -> NDArray:
    """[steps] False inside the gaps of a series, where holding values would invent a flat line."""
    times = np.unique(position)
    silences = np.diff(times, append=times[-1])
    is_gap = silences > max(SILENT_STEPS, SILENT_INTERVALS * np.median(silences))
    before = np.searchsorted(times, grid.step + ROUNDING) - 1
    return ~is_gap[before] | (grid.step - times[before] < 1)
