"""An action column: its choices, its bins or its bounds."""

import math
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel

from worldmodel.logs.features import codes, spellings

NOTHING = {0, "no", "n", "f", "none", "off"}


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
