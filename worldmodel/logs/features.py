"""An input column, and how its raw values become the numbers that networks read.

Raw columns are polars series: Float64 for numbers, String for categories, null where missing.
"""

from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel

Role = Literal["observation", "context", "exogenous"]

MOST_LEVELS = 12
"""A numeric column with no more distinct values than this, each often repeated, is a scale."""

UNSEEN = -1.0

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
    places = {text.lower(): float(i) for i, text in enumerate(categories)}
    lowered = column.str.to_lowercase()
    return lowered.replace_strict(places, default=None, return_dtype=pl.Float64).to_numpy()


def positions(column: pl.Series, categories: list[str]) -> NDArray[np.float64]:
    """The same, but UNSEEN for a new category. Only a missing one is NaN."""
    return np.where(column.is_null(), np.nan, np.nan_to_num(codes(column, categories), nan=UNSEEN))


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
        return positions(column, self.categories) if self.categories else column.to_numpy()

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
