"""Batches of whole episodes, sized by their rows."""

from collections.abc import Iterator

import torch
from torch import Tensor

from worldmodel.logs.episodes import Episodes

CHUNK_ROWS, MOST_CUT = 4096, 0.1


def _chunks(episodes: Episodes, order: Tensor, rows: int) -> list[Tensor]:
    """Consecutive runs of `order`, with about `rows` rows in each."""
    n_chunks = max(1, round(episodes.n_rows / rows))
    chunk = (episodes.lengths[order].cumsum(0) - 1) * n_chunks // episodes.n_rows
    _, sizes = chunk.unique_consecutive(return_counts=True)
    return list(order.split(sizes.tolist()))


def in_order(episodes: Episodes) -> Iterator[Episodes]:
    """Every episode once, in chunks that bound the memory of a forward pass."""
    return map(episodes.select, _chunks(episodes, torch.arange(len(episodes)), CHUNK_ROWS))


def some_of(episodes: Episodes, rows: int) -> Episodes:
    """Random episodes with about this many rows, or all if they have no more."""
    if episodes.n_rows <= rows:
        return episodes
    order = torch.randperm(len(episodes))
    return episodes.select(order[: 1 + int((episodes.lengths[order].cumsum(0) < rows).sum())])


class Shuffled:
    """Endless batches. They are not grouped by length, because length tells the outcome.

    With `exact`, a batch's last episode is cut to make just `rows` rows, if that costs few:
    matrix products are much faster in a shape that they have met before.
    """

    def __init__(
        self, episodes: Episodes, rows: int, exact: bool = False, among: Tensor | None = None
    ) -> None:
        self.episodes, self.rows, self.exact = episodes, min(rows, episodes.n_rows), exact
        self.among = torch.arange(len(episodes)) if among is None else among
        self.waiting = self.among[:0]

    def __next__(self) -> Episodes:
        episodes, rows = self.episodes, self.rows
        ends = episodes.lengths[self.waiting[:rows]].cumsum(0)
        if not len(ends) or ends[-1] < rows:
            self.waiting = torch.cat([self.waiting, self.among[torch.randperm(len(self.among))]])
            ends = episodes.lengths[self.waiting[:rows]].cumsum(0)
        n = 1 + int((ends < rows).sum())
        batch, self.waiting = episodes.select(self.waiting[:n]), self.waiting[n:]
        if self.exact and batch.n_rows - rows <= rows * MOST_CUT:
            return batch.within(rows - batch.first_rows)
        return batch
