"""Per-step action masks: columns that say which choices were open at each decision."""

import numpy as np
import polars as pl
import torch

from worldmodel.errors import InputError
from worldmodel.logs.config import DataConfig
from worldmodel.logs.schema import Schema
from worldmodel.logs.table import Table
from worldmodel.logs.timeline import Timeline


def mask_column(table: Table, name: str, at: Timeline) -> pl.Series:
    """A mask belongs to the row of its action. It is moved to the row that was seen before it."""
    values = table.numbers(name, "; write true or false")
    is_decision = np.isin(np.arange(len(values)), at.acted)
    problem = "must be true or false, to say whether the action was allowed."
    table.refuse(name, is_decision & ~np.isin(values.to_numpy(), [0, 1]), problem)
    moved = np.full(len(values), np.nan)
    moved[at.seen] = values.to_numpy()[at.acted]
    return pl.Series(name, moved, nan_to_null=True)


def refuse_broken_masks(
    table: Table, config: DataConfig, schema: Schema, at: Timeline, action: torch.Tensor
) -> None:
    """Each column's masks must match its choices, leave one open, and allow the logged one [N]."""
    parts = schema.parts[:, action.clamp(min=0)].numpy()
    for column, choice in zip(schema.actions, parts, strict=True):
        if not (names := config.allowed.get(column.name)):
            continue
        if len(names) != len(column.values):
            raise InputError(
                f"{table.source}: data.allowed has {len(names)} entries for {column.name!r}, which "
                f"has {len(column.values)} choices: {', '.join(column.labels[:20])}. "
                "Give one for each."
            )
        always = np.ones(len(table))
        masks = np.stack([table.numbers(n).to_numpy() if n else always for n in names], 1)[at.acted]
        for i in np.flatnonzero(~masks.any(1))[:1]:
            table.fail(names[0] or "", at.acted[i], f"leaves no choice of {column.name!r} allowed.")
        forbidden = (masks[np.arange(len(choice)), choice] == 0) & (action >= 0).numpy()
        for i in np.flatnonzero(forbidden)[:1]:
            problem = f"forbids the logged choice of {column.name!r}. Correct one of the two."
            table.fail(names[choice[i]] or "", at.acted[i], problem)
