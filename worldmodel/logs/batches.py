"""Batches of whole episodes, sized by their rows."""

from collections.abc import Iterator

import torch
from torch import Tensor

from worldmodel.logs.episodes import Episodes

CHUNK_ROWS = 4096


def _chunks(episodes: Episodes, order: Tensor, rows: int) -> list[Tensor]:
    """Consecutive runs of `order`, with about `rows` rows in each."""
    n_chunks = max(1, round(episodes.n_rows / rows))
    chunk = (episodes.lengths[order].cumsum(0) - 1) * n_chunks // episodes.n_rows
    _, sizes = chunk.unique_consecutive(return_counts=True)
    return list(order.split(sizes.tolist()))


def in_order(episodes: Episodes) -> Iterator[Episodes]:
    """Every episode once, in chunks that bound the memory of a forward pass."""
    return map(episodes.select, _chunks(episodes, torch.arange(len(episodes)), CHUNK_ROWS))


class Shuffled:
    """Endless batches. They are not grouped by length, because length tells the outcome."""

    def __init__(self, episodes: Episodes, rows: int) -> None:
        self.episodes, self.rows = episodes, rows
        self.waiting: list[Tensor] = []

    def __next__(self) -> Episodes:
        if not self.waiting:
            self.waiting = _chunks(self.episodes, torch.randperm(len(self.episodes)), self.rows)[
                ::-1
            ]
        return self.episodes.select(self.waiting.pop())
