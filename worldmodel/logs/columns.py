"""The table's feature and action columns, checked against their roles."""

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl
import torch
from torch import Tensor

from worldmodel.errors import InputError
from worldmodel.logs.actions import ActionColumn, Lever
from worldmodel.logs.allowed import mask_column
from worldmodel.logs.config import DataConfig
from worldmodel.logs.episodes import UNKNOWN
from worldmodel.logs.schema import Schema
from worldmodel.logs.table import Table
from worldmodel.logs.timeline import Timeline


class FeatureColumns(Mapping[str, pl.Series]):
    """The features' raw values in each row. A streamed table's are read anew at each use."""

    def __init__(self, table: Table, config: DataConfig, at: Timeline) -> None:
        self.table, self.config, self.at, self.roles = table, config, at, config.roles
        self.kept: dict[str, pl.Series] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self.roles)

    def __len__(self) -> int:
        return len(self.roles)

    def __contains__(self, name: object) -> bool:
        return name in self.roles

    def __getitem__(self, name: str) -> pl.Series:
        if name not in self.kept:
            self.kept = ({} if self.table.is_streamed else self.kept) | {name: self._read(name)}
        return self.kept[name]

    def _read(self, name: str) -> pl.Series:
        table, config = self.table, self.config
        if name in config.masks:
            return mask_column(table, name, self.at)
        column = table.values(name, name in config.categorical)
        if name not in config.context:
            return column
        first, differs = self.at.constant(column)
        problem = "differs from the rest of its episode. Move the column from context to exogenous."
        table.refuse(name, differs, problem)
        return first


def action_column(table: Table, config: DataConfig, name: str) -> pl.Series:
    action = config.actions[name]
    column = (
        table.doses(name) if action.is_dose else table.choices(name, name in config.categorical)
    )
    if not column.count():
        raise InputError(f"{table.source}, column {name!r}: no action is recorded. Fill it in.")
    if action.bins:
        table.refuse(name, column < 0, "is a negative dose. Correct it, or give edges, not bins.")
    return column


def read_levers(schema: Schema, choices: dict[str, pl.Series], at: Timeline) -> Tensor:
    rows = np.stack([at.earlier, at.acted], axis=1)
    scores = np.zeros((*rows.shape, len(schema.levers)), dtype=np.float32)
    for i, lever in enumerate(schema.levers):
        scores[..., i] = (choices[lever.name].to_numpy()[rows] - lever.mean) / lever.std
    scores[rows < 0] = np.nan
    return torch.from_numpy(scores)


def describe_action(
    table: Table, config: DataConfig, column: pl.Series, training_rows: pl.Series
) -> ActionColumn | Lever:
    action = config.actions[column.name]
    if action.low is not None and action.high is not None:
        if not column[training_rows].is_between(action.low, action.high).any():
            raise InputError(
                f"{table.source}, column {column.name!r}: no training value lies between "
                f"{action.low:g} and {action.high:g}. Give low and high in the column's units."
            )
        return Lever.fit(column[training_rows], action.low, action.high)
    if action.bins:
        return ActionColumn.by_quantile(column[training_rows], action.bins)
    if action.edges:
        return ActionColumn.binned(column[training_rows], action.edges)
    # Every row's choice needs a name, also one that the training split never saw.
    return ActionColumn.categorical(column)


def read_propensity(
    table: Table, config: DataConfig, at: Timeline, action: Tensor
) -> Tensor | None:
    if (name := config.propensity) is None:
        return None
    is_density = any(a.is_continuous for a in config.actions.values())
    values = table.numbers(name).to_numpy()
    needed = np.isin(np.arange(len(values)), at.acted) & (action != UNKNOWN).numpy()
    problem = "is not the probability of the logged action. It must be above 0 and at most 1."
    if is_density:
        problem = "is not the probability density of the logged action. It must be above 0."
    table.refuse(name, needed & ~((values > 0) & ((values <= 1) | is_density)), problem)
    return torch.from_numpy(np.where(needed, values, 1.0)[at.acted])
