"""Raw values as a deployed policy gets them, and their encoding as tensor operations.

A *raw* tensor is in the user's units and double precision, with text as positions, UNSEEN for a
new category, and NaN for a missing value.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from worldmodel.errors import InputError
from worldmodel.logs import cells
from worldmodel.logs.actions import ActionColumn
from worldmodel.logs.episodes import UNKNOWN
from worldmodel.logs.features import positions
from worldmodel.logs.schema import Schema


def _is_plain(given: Any, n: int) -> bool:
    """Such numbers need no reading, which would be most of the time of one `act`."""
    if type(given) is list and len(given) == n == 1:
        return type(given[0]) in (float, int) and not math.isinf(given[0])
    if not isinstance(given, np.ndarray) or given.shape != (n,):
        return False
    return (given.dtype == np.float64 or given.dtype.kind in "iub") and not np.isinf(given).any()


def _column(columns: Mapping[str, Any], name: str, n: int, words: Sequence[str]) -> ArrayLike:
    if name not in columns:
        raise InputError(f"The column {name!r} is missing. Give None where it was not measured.")
    given = columns[name]
    if not words and _is_plain(given, n):
        return given
    raw = cells.to_series(name, given)
    if len(raw) != n or raw.dtype.is_nested():
        raise InputError(f"{name!r} needs one value for each of the state's {n} episodes.")
    if words:
        return positions(cells.text(raw), [*words])
    values, bad = cells.numbers(raw)
    if bad.any():
        raise InputError(f"{name!r}: {raw.filter(bad)[0]!r} is not a finite number.")
    return values.to_numpy()


def _padded(rows: list[list[float]]) -> Tensor:
    width = max([1, *map(len, rows)])
    padded = [[*row, *[torch.inf] * (width - len(row))] for row in rows]
    return torch.tensor(padded, dtype=torch.float64).view(len(rows), width)


class Coder:
    def __init__(self, schema: Schema) -> None:
        self.schema, features = schema, schema.features
        figures = [[f.mean, f.std or torch.nan, f.clip] for f in features]
        self.mean, self.std, self.clip = torch.tensor(figures, dtype=torch.float64).T
        self.is_text = torch.tensor([bool(f.categories) for f in features])
        self.is_scale = torch.tensor([bool(f.levels and f.std) for f in features])
        self.between = _padded(
            [np.convolve(f.levels or [0], [0.5, 0.5])[1:-1].tolist() for f in features]
        )
        numbers = [_numbers(column) for column in schema.actions]
        self.edges = _padded(
            [c.edges or own[:-1] for c, own in zip(schema.actions, numbers, strict=True)]
        )
        sizes = schema.action_shape
        self.strides = torch.tensor(
            [int(np.prod(sizes[i + 1 :])) for i in range(len(sizes))]
        ).long()

    def read(self, observation: Mapping[str, Any], n: int) -> Tensor:
        """Raw [n, F]"""
        raw = self._read(observation, n)
        if self.schema.allowed:
            self._refuse_bad_masks(raw)
        return raw

    def read_some(self, columns: Mapping[str, Any], n: int) -> Tensor:
        """The same, with NaN for the columns that are not given."""
        return self._read({f.name: [None] * n for f in self.schema.features} | dict(columns), n)

    def _read(self, columns: Mapping[str, Any], n: int) -> Tensor:
        values = [_column(columns, f.name, n, f.categories) for f in self.schema.features]
        return torch.from_numpy(np.array(values, dtype=float).T)

    def _refuse_bad_masks(self, raw: Tensor) -> None:
        masks = {name for names in self.schema.allowed.values() for name in names}
        for feature, column in zip(self.schema.features, raw.T, strict=True):
            if feature.name in masks and not ((column == 0) | (column == 1)).all():
                name = feature.name
                raise InputError(f"{name!r} says which actions are allowed. Give true or false.")
        if not self.schema.open_actions(raw).any(-1).all():
            raise InputError("The masks leave an episode with no allowed action.")

    def read_taken(self, taken: Mapping[str, Any], n: int) -> Tensor:
        """Raw [n, action columns]. Doses stay as they were given, and not as their bins."""
        values = []
        for column in self.schema.controls:
            is_choice = isinstance(column, ActionColumn) and column.edges is None
            words = [*map(str, column.values)] if column.is_text else []  # type: ignore[union-attr]
            values.append(own := np.array(_column(taken, column.name, n, words), float))
            if is_choice and isinstance(column, ActionColumn):
                for i in np.flatnonzero(~np.isin(own, _numbers(column)) & ~np.isnan(own))[:1]:
                    shown, known = np.asarray(taken[column.name]).tolist(), column.labels[:20]
                    raise InputError(
                        f"{column.name!r}: {np.atleast_1d(shown).item(i)!r} is not an action. "
                        f"Use {', '.join(known)}."
                    )
        return torch.from_numpy(np.array(values).T)

    def encode(self, raw: Tensor) -> Tensor:
        """[B, F] What `Schema.encode` gives."""
        encoded = ((raw - self.mean) / self.std).maximum(-self.clip).minimum(self.clip)
        encoded = torch.where(self.is_scale, (raw[..., None] > self.between).sum(-1), encoded)
        encoded = torch.where(self.is_text, raw, encoded)
        return encoded.masked_fill(raw.isnan() | self.is_text & (raw < 0), torch.nan).float()

    def joint(self, actions: Tensor) -> Tensor:
        """[B] From raw actions [B, action columns]. UNKNOWN if any is missing."""
        known = ~actions.isnan().any(-1)
        if not self.schema.actions:
            return torch.where(known, 0, UNKNOWN)
        parts = (actions[:, : len(self.edges), None] > self.edges).sum(-1)
        return torch.where(known, (parts * self.strides).sum(-1), UNKNOWN)

    def named(self, actions: Tensor) -> dict[str, NDArray]:
        """Raw actions [B, action columns], as `act` returns them."""
        columns = self.schema.decode_actions(self.joint(actions))
        levers = actions[:, len(columns) :].numpy().T
        return columns | {c.name: v.copy() for c, v in zip(self.schema.levers, levers, strict=True)}


def _numbers(column: ActionColumn) -> list[float]:
    """Each choice as a raw value."""
    return np.array(range(len(column.values)) if column.is_text else column.values, float).tolist()
