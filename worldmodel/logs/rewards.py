"""What each decision paid, and which episodes really ended."""

import re
from collections.abc import Iterable
from functools import reduce

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from worldmodel.errors import InputError
from worldmodel.logs.config import DataConfig
from worldmodel.logs.expressions import Categories, Expression
from worldmodel.logs.features import codes, spellings
from worldmodel.logs.sheets import plain
from worldmodel.logs.table import Table
from worldmodel.logs.timeline import Timeline

LARGEST = 1e15
"""Squares of larger rewards overflow single precision."""
SHIFTED = re.compile("^(next|previous)_", re.IGNORECASE)
RAGHU = (
    '-0.025 * ("next_{0}" = "{0}" and "next_{0}" > 0) - 0.125 * ("next_{0}" - "{0}")'
    ' - 2 * tanh("next_{1}" - "{1}")'
)


def by_name(text: str, columns: Iterable[str]) -> str:
    """`raghu` is the reward of Raghu et al. (2017) on raw SOFA and lactate. Other text stays."""
    if text.strip().lower() != "raghu":
        return text
    lactate = "lactate" if "lactate" in map(plain, columns) else "Arterial_lactate"
    return RAGHU.format("SOFA", lactate)


def names_in(text: str, label: str, known: list[str]) -> list[str]:
    """The columns that a formula reads, before there is a table of steps to look in."""
    if plain(text) in map(plain, known):
        return [text]
    names = Expression.parse(by_name(text, known), label).names
    return [n if plain(n) in map(plain, known) else SHIFTED.sub("", n) for n in names]


class Formula:
    """A reward, an outcome or a cost, with its names tied to the table's columns."""

    def __init__(self, text: str, label: str, table: Table) -> None:
        self.table, self.is_column = table, text in table
        text = text if self.is_column else by_name(text, table.sheets[0].header)
        make = Expression.column if self.is_column else Expression.parse
        self.expression = make(text, label)
        self.sources = {name: self._source(name) for name in self.expression.names}
        """The column that each name reads: X, for next_X and previous_X."""

    def _source(self, name: str) -> str:
        return name if name in self.table else SHIFTED.sub("", name)

    def evaluate(self, parts: Iterable[Expression], config: DataConfig, at: Timeline) -> Tensor:
        """[N, parts] at each decision."""
        read = {name: self._read(name, config, at) for name in self.sources}
        values = []
        for part in parts:
            value = part(read).expand(len(at.acted))
            inputs = [
                c.codes if isinstance(c, Categories) else c for c in map(read.get, part.names)
            ]
            known = ~reduce(torch.logical_or, map(torch.isnan, inputs), torch.tensor(False))  # type: ignore[arg-type]
            for i in ((value.isnan() & known) | (value.abs() > LARGEST)).nonzero()[:1, 0]:
                source, row = self.table.place(at.acted[i])
                raise InputError(
                    f"{source}, row {row}: {part.label} gives {value[i]:g} in {part}. "
                    "Correct the row, or guard the expression with case or greatest."
                )
            if value.isnan().all():
                raise InputError(
                    f"{self.table.source}: {part} in {part.label} is missing at every decision. "
                    "Fill in its columns, or remove it."
                )
            values.append(value)
        return torch.stack(values, dim=1)

    def _read(self, name: str, config: DataConfig, at: Timeline) -> Tensor | Categories:
        source = self.sources[name]
        observed = {plain(n) for n in config.roles}
        observed |= {plain(s) for n, s in self.sources.items() if n != s}
        observed -= {plain(n) for n in config.actions}
        if config.timing == "same_window":
            observed -= {plain(n) for n in config.masks}
        if self.is_column:
            column = self.table.numbers(source)
        else:
            column = self.table.values(source, plain(source) in map(plain, config.categorical))
        once_an_episode = self.expression.label == "data.outcome" and plain(source) not in observed
        if once_an_episode or plain(source) in map(plain, config.context):
            first, differs = at.constant(column)
            column = column.zip_with(at.per_episode(differs, pl.first().any()), first)

        if name != source and name.lower().startswith("previous_"):
            if plain(source) not in map(plain, config.actions):
                raise InputError(f"{self.expression.label}: in {name}, {source} is no action.")
            rows = at.earlier
        elif name != source:
            if plain(source) not in observed:
                raise InputError(
                    f"{self.expression.label}: {name} is the next action, not a result."
                )
            rows = at.following
        else:
            rows = at.seen if plain(source) in observed and not self.is_column else at.acted
        names = spellings(column) if column.dtype == pl.String else None
        values = column.to_numpy() if names is None else codes(column, names)
        picked = torch.from_numpy(np.where(rows < 0, np.nan, values[rows]))
        return picked if names is None else Categories(picked, names)


class Rewards:
    """The additive terms [N, K] of the reward, the outcome last, and the endings [E]."""

    def __init__(
        self, formulas: dict[str, Formula], table: Table, config: DataConfig, at: Timeline
    ) -> None:
        self.names: list[str] = []
        terms = []
        if reward := formulas.get("reward"):
            parts = reward.expression.terms()
            self.names += map(str, parts)
            terms.append(reward.evaluate(parts, config, at))

        outcome = torch.full((len(at.last),), torch.nan, dtype=torch.float64)
        if formula := formulas.get("outcome"):
            outcome = formula.evaluate([formula.expression], config, at)[at.last, 0]
        self.terminated = torch.from_numpy(_endings(table, config, at, ~outcome.isnan().numpy()))
        if formula:
            self.names.append("outcome")
            paid = torch.zeros(len(at.acted), 1, dtype=torch.float64)
            paid[at.last, 0] = torch.where(self.terminated, outcome, 0.0)
            terms.append(paid)
        self.terms = torch.cat(terms, dim=1).float()


def _endings(table: Table, config: DataConfig, at: Timeline, has_outcome: NDArray) -> NDArray:
    lengths, last_rows = at.lengths, at.acted[at.last]
    if config.episode is None:
        return np.zeros(len(lengths), dtype=bool)
    if config.outcome and not has_outcome.any():
        raise InputError(f"{table.source}: data.outcome is missing on every episode's last row.")
    if config.horizon and (dropped := has_outcome & (lengths > config.horizon)).any():
        raise InputError(
            f"{table.source}: data.horizon {config.horizon} would drop the known outcome of "
            f"{dropped.sum():,} episodes. Remove it, or raise it to {lengths[dropped].max()}."
        )
    if config.terminated is None:
        if not (config.outcome or config.horizon):
            _refuse_pile_up(table, lengths)
        return np.ones(len(lengths), dtype=bool)

    name = config.terminated
    flag = table.numbers(name, "; write true or false")
    table.refuse(name, ~flag.is_in([0.0, 1.0]), "is not true or false.")
    is_last = np.isin(np.arange(len(flag)), last_rows)
    final_row = np.isin(np.arange(len(flag)), at.seen[at.following >= 0], invert=True)
    on_every_row = at.per_episode(flag, pl.first().fill_null(0).min()).to_numpy() == 1
    early = (flag.to_numpy() == 1) & ~final_row & ~on_every_row
    table.refuse(name, early, "ends an episode that has later rows. Give those their own id.")
    unknown = is_last & flag.is_null().to_numpy()
    unknown[last_rows[has_outcome]] = False
    table.refuse(name, unknown, "is on a last row. Write true for a real end, false for a cut.")
    return has_outcome | (flag.to_numpy()[last_rows] == 1)


def _refuse_pile_up(table: Table, lengths: NDArray) -> None:
    """Many episodes of exactly the greatest length were probably cut there, not ended."""
    longest = lengths.max()
    piled, just_below = (lengths == longest).sum(), (lengths == longest - 1).sum()
    if longest > 1 and piled >= 10 and piled - just_below > 3 * np.sqrt(piled + just_below):
        raise InputError(
            f"{table.source}: {piled:,} of {len(lengths):,} episodes stop at exactly {longest} "
            "decisions, so they may have been cut there. Give data.terminated to say which "
            f"really ended, or set data.horizon to {longest} to count value only that far."
        )
