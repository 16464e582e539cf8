"""A new table as histories for a trained run: every row is something that was seen."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from worldmodel.logs.actions import ActionColumn
from worldmodel.logs.coding import Coder
from worldmodel.logs.config import DataConfig
from worldmodel.logs.episodes import Episodes
from worldmodel.logs.reading import table_of
from worldmodel.logs.schema import Schema
from worldmodel.logs.table import Table
from worldmodel.logs.timeline import Timeline


@dataclass(frozen=True)
class Histories:
    """N rows in time order. Of `episodes`, only what an encoder reads is filled in."""

    table: Table
    rows: NDArray
    """[N] Their places in the table."""
    episodes: Episodes
    latest: Tensor
    """[N, F] Raw."""
    previous: Tensor
    """[N, action columns] Raw: the action that led to each."""
    has_masks: Tensor
    """[N] False where the masks of the coming decision would be on a row that is not there."""

    @classmethod
    def read(cls, config: DataConfig, schema: Schema, frame: Any = None) -> "Histories":
        """It needs no rewards or outcomes, and actions may be blank."""
        unneeded = dict.fromkeys(("group", "terminated", "propensity"))
        config = config.model_copy(update=unneeded)
        table, coder = table_of(config, frame), Coder(schema)
        table.settle_decimal([*config.roles, *config.actions, *filter(None, [config.time])])
        at = Timeline.of(table, config.model_copy(update={"timing": "observe_then_act"}))
        is_late = config.timing == "same_window"
        columns = {
            f.name: table.values(f.name, True) if f.categories else table.numbers(f.name)
            for f in schema.features
        }
        columns |= {name: at.constant(columns[name])[0] for name in config.context}
        raw = schema.raw(columns)
        masks = torch.tensor([is_late and f.name in config.masks for f in schema.features])
        raw = torch.where(masks, _at(raw, at.following), raw[at.seen])
        previous = _at(_actions(table, schema, coder), at.acted if is_late else at.earlier)

        joint, first, n = coder.joint(previous), torch.from_numpy(at.first), len(at.first)
        figures = [[c.mean, c.std] for c in schema.levers]
        mean, std = torch.tensor(figures, dtype=torch.float64).view(-1, 2).T
        levers = ((previous[:, len(schema.actions) :] - mean) / std).float()
        episodes = Episodes(
            offsets=torch.from_numpy(at.offsets),
            obs=(obs := coder.encode(raw)),
            action=joint.roll(-1),
            reward=obs[:, :0],
            earlier_action=joint[first],
            final_obs=obs[first],
            has_final=torch.zeros(n, dtype=torch.bool),
            terminated=torch.zeros(n, dtype=torch.bool),
            group=torch.arange(n),
            source=torch.arange(len(obs)),
            levers=levers[:, None].expand(-1, 2, -1),
        )
        has_masks = ~(raw.isnan() & masks).any(1)
        return cls(table, at.seen, episodes, episodes.latest(raw), previous, has_masks)


def _at(values: Tensor, rows: NDArray) -> Tensor:
    return values[rows].masked_fill(torch.from_numpy(rows < 0)[:, None], torch.nan)


def _actions(table: Table, schema: Schema, coder: Coder) -> Tensor:
    columns: dict[str, pl.Series] = {}
    for column in schema.controls:
        name = column.name
        columns[name] = own = table.values(name, True) if column.is_text else table.doses(name)
        if isinstance(column, ActionColumn):
            strange = np.isnan(column.encode(own)) & own.is_not_null().to_numpy()
            table.refuse(
                name, strange, f"is not one of the actions: {', '.join(column.labels[:20])}."
            )
    return coder.read_taken(columns, len(table))
