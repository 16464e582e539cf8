"""All the columns of one data set, and their rows as tensors."""

import math
from collections.abc import Mapping

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor

from worldmodel.logs.actions import ActionColumn, Lever
from worldmodel.logs.episodes import UNKNOWN
from worldmodel.logs.features import Feature

BLOCK_ROWS = 8192
"""Rows are encoded in blocks that fit the cache."""


class Schema(BaseModel):
    """The columns of one data set. Observations come first among the features."""

    features: list[Feature]
    actions: list[ActionColumn]
    reward_terms: list[str]
    horizon: int | None = None
    allowed: dict[str, list[str | None]] = {}
    """For an action column, the feature that is 1 where each choice is open, if it needs one."""
    levers: list[Lever] = []
    """The continuous actions. `actions` holds the others."""
    setpoints: dict[str, str] = {}
    series: bool = False

    @property
    def controls(self) -> list[ActionColumn | Lever]:
        return [*self.actions, *self.levers]

    @property
    def parts(self) -> Tensor:
        """[action columns, A] Each column's choice in each joint action."""
        return torch.as_tensor(np.indices(self.action_shape).reshape(-1, self.n_actions))

    @property
    def observed(self) -> list[Feature]:
        """The features that a model predicts. Context and exogenous columns are given to it."""
        return [feature for feature in self.features if feature.role == "observation"]

    @property
    def action_shape(self) -> tuple[int, ...]:
        return tuple(len(column.values) for column in self.actions)

    @property
    def n_actions(self) -> int:
        return math.prod(self.action_shape)

    def encode(self, columns: Mapping[str, pl.Series]) -> Tensor:
        """Raw feature columns as [N, F]."""
        rows = np.empty((len(columns[self.features[0].name]), len(self.features)), np.float32)
        for start in range(0, len(rows), BLOCK_ROWS):
            block = [f.encode(columns[f.name].slice(start, BLOCK_ROWS)) for f in self.features]
            torch.from_numpy(rows[start : start + BLOCK_ROWS]).copy_(
                torch.from_numpy(np.array(block, np.float32)).T
            )
        return torch.from_numpy(rows)

    def raw(self, columns: dict[str, pl.Series]) -> Tensor:
        """[N, F] In the user's units."""
        return torch.from_numpy(np.array([f.raw(columns[f.name]) for f in self.features], float).T)

    def decode(self, obs: Tensor) -> dict[str, NDArray]:
        """Encoded features [N, F] as raw columns."""
        return {f.name: f.decode(c) for f, c in zip(self.features, obs.numpy().T, strict=True)}

    @property
    def needs(self) -> Tensor:
        """[F, A] 1 where a joint action is open only if that feature is 1."""
        names, needs = (
            [f.name for f in self.features],
            torch.zeros(len(self.features), self.n_actions),
        )
        for column, part in zip(self.actions, self.parts, strict=True):
            for choice, name in enumerate(self.allowed.get(column.name, [])):
                if name:
                    needs[names.index(name), part == choice] = 1
        return needs

    def open_actions(self, obs: Tensor) -> Tensor:
        """[N, A] The actions that the masks among encoded features [N, F] allow."""
        if not self.allowed:
            return torch.ones(obs.shape[0], self.n_actions, dtype=torch.bool)
        return (obs == 0).float() @ self.needs == 0

    def encode_actions(self, columns: dict[str, pl.Series]) -> Tensor:
        """Raw action columns as joint indices [N]. The first column varies slowest.

        An action is UNKNOWN if any part of it is missing, continuous ones too.
        """
        joint = np.zeros(1)
        for column in self.actions:
            joint = joint * len(column.values) + column.encode(columns[column.name])
        for lever in self.levers:
            joint = joint + 0 * columns[lever.name].to_numpy()
        return torch.from_numpy(np.nan_to_num(joint, nan=UNKNOWN)).long()

    def by_column(self, shares: Tensor) -> list[Tensor]:
        """Shares of the joint actions [A], as shares of each column's choices."""
        return [part.bincount(shares) for part in self.parts]

    def describe(self, action: int) -> str:
        """A joint action in the user's words."""
        parts = zip(self.actions, np.unravel_index(action, self.action_shape), strict=True)
        return ", ".join(f"{column.name} {column.labels[i]}" for column, i in parts)

    def decode_actions(self, action: Tensor) -> dict[str, NDArray]:
        """Joint indices [N] as raw action columns."""
        parts = (
            np.unravel_index(action.numpy() % self.n_actions, self.action_shape)
            if self.actions
            else ()
        )
        return {c.name: np.array(c.values)[i] for c, i in zip(self.actions, parts, strict=True)}
