"""Train fits everything, validation chooses, and test is read only by `evaluate`."""

import numpy as np
from numpy.typing import NDArray

SHARES = {"test": 0.2, "validation": 0.1}


def split_by_group(group: NDArray, seed: int) -> dict[str, NDArray]:
    """The episodes of each split, given each episode's group. A group is never divided."""
    distinct, index = np.unique(group, return_inverse=True)
    n = len(distinct)
    place = np.random.default_rng(seed).permutation(n)[index]
    held_out = [max(1, round(share * n)) if n >= 3 else 0 for share in SHARES.values()]
    split = np.searchsorted(np.cumsum(held_out), place, side="right")
    return {name: np.flatnonzero(split == i) for i, name in enumerate([*SHARES, "train"])}
