"""Train fits everything, validation chooses, and test is read only by `evaluate`."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

TEST_SHARE, VALIDATION_SHARE = 0.2, 0.1
SAMPLE_SHARES = 0.5, 0.1, 0.4
"""The test split gets more than its share of a sample, since it sets the intervals' width."""
MARGIN_SHARE, LONGEST_MARGIN = 0.01, 500


class Splits(NamedTuple):
    """The indices of each split's episodes. A group is never divided."""

    train: NDArray
    validation: NDArray
    test: NDArray

    def of(self, *names: str) -> Tensor:
        return torch.as_tensor(np.concatenate([getattr(self, name) for name in names]))


def _places(group: NDArray, seed: int) -> tuple[NDArray, int]:
    """Each episode's group's place in a random order, and the number of groups."""
    distinct, index = np.unique(group, return_inverse=True)
    return np.random.default_rng(seed).permutation(len(distinct))[index], len(distinct)


def _held_out(place: NDArray, n: int, first: int, n_test: int, n_validation: int) -> Splits:
    part = np.searchsorted([n_test, n_test + n_validation], (place - first) % n, side="right")
    return Splits(*(np.flatnonzero(part == i) for i in (2, 1, 0)))


def split_by_group(group: NDArray, seed: int) -> Splits:
    """Given each episode's group. Fewer than three groups are all for training."""
    place, n = _places(group, seed)
    sizes = (max(1, round(share * n)) if n >= 3 else 0 for share in (TEST_SHARE, VALIDATION_SHARE))
    return _held_out(place, n, 0, *sizes)


def sampled(splits: Splits, lengths: NDArray, rows: int, seed: int) -> Splits:
    """Random episodes of each split, with about this many rows in all."""
    if lengths.sum() <= rows:
        return splits

    def some(index: NDArray, share: float) -> NDArray:
        order = np.random.default_rng(seed).permutation(index)
        return np.sort(order[lengths[order].cumsum() - lengths[order] < share * rows])

    return Splits(*map(some, splits, SAMPLE_SHARES))


def split_by_time(n: int) -> dict[str, range]:
    """The decisions of a series. Those in the margin before a later split are only history."""
    margin = min(LONGEST_MARGIN, math.ceil(MARGIN_SHARE * n))
    test, validation = (n - round(n * s) for s in (TEST_SHARE, TEST_SHARE + VALIDATION_SHARE))
    return {
        "train": range(validation),
        "validation": range(min(validation + margin, test), test),
        "test": range(min(test + margin, n), n),
    }


def cross_fitting_folds(group: NDArray, seed: int, folds: int) -> list[Splits]:
    """Splits whose test parts hold every episode once."""
    place, n = _places(group, seed)
    n_validation = max(1, round(VALIDATION_SHARE * n * (1 - 1 / folds)))
    edges = [i * n // folds for i in range(folds + 1)]
    return [
        _held_out(place, n, edges[i], edges[i + 1] - edges[i], n_validation) for i in range(folds)
    ]
