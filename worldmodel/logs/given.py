"""A policy that the user brings: probability columns in the table, or a Python function."""

from collections.abc import Callable

import numpy as np
import polars as pl
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from worldmodel.errors import InputError
from worldmodel.logs.config import DataConfig
from worldmodel.logs.reading import Logs

PolicyFunction = Callable[[pl.DataFrame], ArrayLike]
ROUNDING = 0.02
"""How far from 1 a row's probabilities may sum, since tables round them."""


def decisions(logs: Logs, config: DataConfig) -> pl.DataFrame:
    """Each decision's episode, step, what was seen, and the action before it, in raw values."""
    assert config.episode is not None
    at, previous = logs.timeline, logs.episodes.previous_action
    earlier = logs.schema.decode_actions(previous.clamp(min=0))
    unknown = pl.Series(previous.numpy() < 0)
    return pl.DataFrame(
        {
            "step": logs.episodes.step.numpy(),
            **{f"previous_{n}": pl.Series(v).set(unknown, None) for n, v in earlier.items()},
            config.episode: logs.table.ids(config.episode)[at.acted],
            **{name: column[at.seen] for name, column in logs.columns.items()},
        }
    )


def from_columns(logs: Logs, names: list[str]) -> Tensor:
    """[N, A] The columns hold the probabilities of the action on their own row."""
    table, rows = logs.table, logs.timeline.acted
    if len(names) != logs.schema.n_actions:
        choices = "; ".join(f"{c.name}: {', '.join(c.labels[:12])}" for c in logs.schema.actions)
        raise InputError(
            f"{table.source}: evaluate.policy_columns has {len(names)} columns, but there are "
            f"{logs.schema.n_actions} actions ({choices}). Give one for each, in that order."
        )
    values = np.stack([table.numbers(name).to_numpy()[rows] for name in names], axis=1)
    if fault := _fault(values, logs):
        table.fail(names[fault[1]], rows[fault[0]], fault[2])
    return _normalised(values)


def from_function(logs: Logs, config: DataConfig, policy: PolicyFunction) -> Tensor:
    """[N, A] The function is called once, on the frame of all `decisions`."""
    values = np.asarray(policy(decisions(logs, config)), dtype=float)
    if values.shape != (shape := (logs.episodes.n_rows, logs.schema.n_actions)):
        raise InputError(
            f"The policy must return probabilities of shape {shape}, not {values.shape}."
        )
    if fault := _fault(values, logs):
        raise InputError(f"The policy's row {fault[0]}: {values[fault[:2]]} {fault[2]}")
    return _normalised(values)


def _fault(values: NDArray, logs: Logs) -> tuple[int, int, str] | None:
    """The row and column of the first entry that is no probability, and what is wrong with it."""
    for row, column in np.argwhere(~((values >= 0) & (values <= 1 + 1e-6)))[:1]:
        return row, column, "is not a probability from 0 to 1."
    for row in np.flatnonzero(np.abs(values.sum(1) - 1) > ROUNDING)[:1]:
        return row, 0, f"starts probabilities that sum to {values[row].sum():.4g}, not 1."
    closed = ~logs.schema.open_actions(logs.episodes.obs).numpy()
    for row, column in np.argwhere(closed & (values > 0))[:1]:
        return row, column, "is the probability of an action that data.allowed forbids there."
    if (lawful := logs.episodes.lawful) is not None:
        for row, column in np.argwhere(~lawful.numpy() & (values > 0))[:1]:
            return row, column, "is the probability of an action that the rules forbid there."
    return None


def _normalised(values: NDArray) -> Tensor:
    return torch.from_numpy(values / values.sum(1, keepdims=True)).float()
