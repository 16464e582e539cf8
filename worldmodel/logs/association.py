"""Measures of how much one column tells of another, for the check on leaks."""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from worldmodel.logs.features import codes, spellings

FEWEST, FEWEST_EACH, NEARLY_ALL = 20, 5, 0.98


class Column(NamedTuple):
    values: NDArray
    """NaN where missing."""
    is_text: bool

    @classmethod
    def of(cls, series: pl.Series) -> "Column":
        if series.dtype == pl.String:
            return cls(codes(series, spellings(series)), True)
        return cls(series.to_numpy(), False)

    def at(self, rows: NDArray) -> "Column":
        return Column(self.values[rows], self.is_text)


def both(x: NDArray, y: NDArray) -> tuple[NDArray, NDArray]:
    known = np.isfinite(x) & np.isfinite(y)
    return (x, y) if known.all() else (x[known], y[known])


def correlation(x: NDArray, y: NDArray) -> float:
    x, y = both(x, y)
    if len(x) < FEWEST or not (np.ptp(x) and np.ptp(y)):
        return 0.0
    # One shared outlier must not pass for agreement.
    x, y = (v - v.mean() for v in (x, y))
    typical = np.abs(x * y) < 0.2 * np.abs(x * y).sum()
    x, y = (v[typical] - v[typical].mean() for v in (x, y))
    return float(x @ y / max(np.sqrt((x @ x) * (y @ y)), 1e-300))


def _level_means(x: NDArray, y: NDArray) -> NDArray:
    """The mean of y over the other rows with the same x."""
    _, level, count = np.unique(x, return_inverse=True, return_counts=True)
    others = np.bincount(level, y)[level] - y
    return np.where(count[level] > 1, others / np.maximum(count[level] - 1, 1), y.mean())


def explained(x: NDArray, y: NDArray) -> float:
    """The share of the variance of y that the levels of x explain."""
    x, y = both(x, y)
    if len(x) < FEWEST or not np.ptp(y) or (y != np.median(y)).sum() < FEWEST_EACH:
        return 0.0
    return float(1 - np.square(y - _level_means(x, y)).mean() / y.var())


def separates(column: Column, worse: NDArray) -> bool:
    """Whether it tells two outcomes apart almost without fail, or all but rules one out."""
    x, y = both(column.values, worse)
    if len(x) < FEWEST or min(y.sum(), (1 - y).sum()) < FEWEST_EACH:
        return False
    if column.is_text:
        _, level, count = np.unique(x, return_inverse=True, return_counts=True)
        if 10 * len(count) > len(x):
            return False
        x = (np.bincount(level, y) / count)[level]
    ranks = pl.Series(x).rank().to_numpy()
    area = abs((ranks[y == 1].mean() - ranks[y == 0].mean()) / len(x)) + 0.5
    if area >= NEARLY_ALL or area < 0.85 or len(levels := np.unique(x)) > 2:
        return area >= NEARLY_ALL
    share, count = (np.array([f(y[x == level]) for level in levels]) for f in (np.mean, len))
    expected = count * np.where(share < 0.5, y.mean(), 1 - y.mean())
    return bool(((np.minimum(share, 1 - share) < 0.003) & (expected >= 15)).any())


def coincides(x: NDArray, y: NDArray) -> bool:
    """Whether x often equals y exactly, and its neighbours in time seldom do."""
    x, y = both(x, y)
    if len(np.unique(y)) < FEWEST:
        return len(y) > FEWEST and (x == y).all() and np.ptp(y) > 0
    unusual = (y != 0) & (y != np.median(y))
    now, *beside = (np.isclose(np.roll(x, k), y, 1e-6, 0)[unusual].mean() for k in (0, 1, -1))
    return bool(now > 0.05 and now > 5 * max(beside) and now * unusual.sum() >= FEWEST)
