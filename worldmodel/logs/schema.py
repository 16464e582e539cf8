"""What each column is, and how its raw values become the numbers that networks read.

Raw columns are polars series: Float64 for numbers, String for categories, null where missing.
"""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Literal

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor

from worldmodel.logs.episodes import UNKNOWN

Role = Literal["observation", "context", "exogenous"]
MOST_LEVELS = 12
"""A numeric column with no more distinct values than this, each often repeated, is a scale."""
UNSEEN = -1.0
NOTHING = {0, "no", "n", "f", "none", "off"}
BLOCK_ROWS = 8192
"""Rows are encoded in blocks that fit the cache."""
CLIP = 10.0
"""Standard deviations beyond which a value is clipped, so that one outlier cannot rule."""


def spellings(column: pl.Series) -> list[str]:
    """The categories of a text column in order, each in its most frequent letter case."""
    counts = column.drop_nulls().rename("text").value_counts()
    ranked = counts.sort("count", "text", descending=[True, False])
    key = pl.col("text").str.to_lowercase()
    number = key.cast(pl.Float64, strict=False)
    return ranked.filter(key.is_first_distinct()).sort(number, key)["text"].to_list()


def codes(column: pl.Series, categories: list[str]) -> NDArray[np.float64]:
    """Each cell's position among the categories, in any letter case. NaN if it is not there."""
    positions = {text.lower(): float(i) for i, text in enumerate(categories)}
    lowered = column.str.to_lowercase()
    return lowered.replace_strict(positions, default=None, return_dtype=pl.Float64).to_numpy()


class Feature(BaseModel):
    """An input column: a continuous number, a numeric scale (`levels`) or text (`categories`)."""

    name: str
    role: Role
    mean: float = 0.0
    std: float = 1.0
    levels: list[float] = []
    categories: list[str] = []
    gaps: bool = False
    clip: float = CLIP

    @classmethod
    def fit(cls, column: pl.Series, role: Role, smooth: bool = False) -> "Feature":
        """Describe a column from its training rows.

        If `smooth`, numbers have no levels and are all but unclipped, since a plant drifts.
        """
        feature = cls(name=column.name, role=role, gaps=column.has_nulls())
        feature.clip = 1e4 if smooth else CLIP
        if column.dtype == pl.String:
            feature.categories = spellings(column) or [""]
        elif len(values := column.drop_nulls().to_numpy()):
            feature.mean = float(values.mean())
            feature.std = float(values.std()) if np.ptp(values) else 1.0
            most = min(MOST_LEVELS, len(values) // 10)
            # The first rows are enough to rule out most columns.
            if not smooth and all(len(np.unique(v)) <= most for v in (values[:1000], values)):
                feature.levels = np.unique(values).tolist()
        else:
            feature.std = 0.0
        return feature

    @property
    def n_codes(self) -> int:
        """How many distinct values it takes, or zero for a continuous number."""
        return len(self.categories or self.levels)

    def raw(self, column: pl.Series) -> NDArray[np.float64]:
        """The numbers, or each category's position. NaN if missing, and UNSEEN if new."""
        if not self.categories:
            return column.to_numpy()
        known = np.nan_to_num(codes(column, self.categories), nan=UNSEEN)
        return np.where(column.is_null(), np.nan, known)

    def encode(self, column: pl.Series) -> NDArray[np.float64]:
        """A z-score, the nearest level's position, or the category's. NaN if missing or new."""
        if self.categories:
            return codes(column, self.categories)
        values = column.to_numpy()
        if not self.std:  # Training never saw a value, so no weight knows what one means.
            return np.full(len(values), np.nan)
        if not self.levels:
            scores = values - self.mean
            return np.divide(scores, self.std, out=scores).clip(-self.clip, self.clip, out=scores)
        levels = np.array(self.levels)
        nearest = np.searchsorted((levels[1:] + levels[:-1]) / 2, values)
        return np.where(np.isnan(values), np.nan, nearest)

    def decode(self, encoded: NDArray) -> NDArray:
        """Raw values again. A missing one is NaN, or None among categories."""
        if not self.n_codes:
            return encoded.astype(float) * self.std + self.mean
        values = np.array([*self.categories, None] if self.categories else [*self.levels, np.nan])
        return values[np.nan_to_num(encoded, nan=-1).astype(int)]


class ActionColumn(BaseModel):
    """One part of the action: a choice among `values`, or a dose cut into bins by `edges`."""

    name: str
    values: list[str] | list[int] | list[float]
    """What `act` returns for each choice. For a bin, its median training dose."""
    edges: list[float] | None = None
    """Bin i holds doses above edges[i - 1], up to and including edges[i]."""

    @classmethod
    def categorical(cls, column: pl.Series) -> "ActionColumn":
        if column.dtype == pl.String:
            return cls(name=column.name, values=spellings(column))
        values = column.drop_nulls().unique().sort()
        whole = (values == values.round()).all()
        return cls(name=column.name, values=(values.cast(pl.Int64) if whole else values).to_list())

    @classmethod
    def binned(cls, column: pl.Series, edges: list[float]) -> "ActionColumn":
        """Cut the training doses at the edges."""
        doses = column.drop_nulls().to_numpy()
        bins = np.searchsorted(edges, doses)
        # An empty bin still needs a dose of its own, so that `encode` inverts `values`.
        inside = [*edges, math.nextafter(edges[-1], math.inf)] if edges else [0.0]
        values = [
            float(np.median(doses[bins == i])) if (bins == i).any() else dose
            for i, dose in enumerate(inside)
        ]
        return cls(name=column.name, values=values, edges=edges)

    @classmethod
    def by_quantile(cls, column: pl.Series, bins: int) -> "ActionColumn":
        """A bin for zero, then quantiles of the other training doses. Tied bins are merged."""
        doses = column.drop_nulls().to_numpy()
        given = doses[doses > 0]
        if not len(given):
            return cls.binned(column, [0.0])
        cuts = np.unique([0.0, *np.quantile(given, np.arange(1, bins - 1) / (bins - 1))])
        highest_below = np.searchsorted(np.sort(given), cuts, side="right")
        useful = (np.diff(highest_below, prepend=-1) > 0) & (highest_below < len(given))
        return cls.binned(column, cuts[useful].tolist())

    @property
    def is_text(self) -> bool:
        return isinstance(self.values[0], str)

    @property
    def nothing(self) -> int | None:
        """The choice that is zero, false, no, none or off, if there is one."""
        values = [v.lower() if isinstance(v, str) else v for v in self.values]
        return next((i for i, value in enumerate(values) if value in NOTHING), None)

    @property
    def labels(self) -> list[str]:
        """Each choice in the user's units."""
        if not self.edges:
            return [v if isinstance(v, str) else f"{v:.10g}" for v in self.values]
        edges = [f"{edge:.4g}" for edge in self.edges]
        between = [f"({low}, {high}]" for low, high in pairwise(edges)]
        lowest = "0" if self.edges[0] == self.values[0] == 0 else f"<= {edges[0]}"
        return [lowest, *between, f"> {edges[-1]}"]

    def encode(self, column: pl.Series) -> NDArray[np.float64]:
        """The position of each choice. NaN where it is missing or not one of them."""
        if self.is_text:
            return codes(column, [str(value) for value in self.values])
        raw = column.to_numpy()
        if self.edges is not None:
            return np.where(np.isnan(raw), np.nan, np.searchsorted(self.edges, raw))
        values = np.array(self.values, dtype=float)
        position = np.searchsorted(values, raw).clip(max=len(values) - 1)
        return np.where(values[position] == raw, position, np.nan)


class Lever(BaseModel):
    """A continuous action: its bounds, and where it was in the training logs."""

    name: str
    low: float
    high: float
    mean: float
    std: float
    least: float
    most: float

    @classmethod
    def fit(cls, column: pl.Series, low: float, high: float) -> "Lever":
        values = column.drop_nulls().to_numpy()
        logged = {"mean": values.mean(), "least": values.min(), "most": values.max()}
        std = values.std() if np.ptp(values) else high - low
        return cls(name=column.name, low=low, high=high, std=std, **logged)

    @property
    def is_text(self) -> bool:
        return False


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
