"""Prioritised replay (Schaul et al., 2016)."""

import torch
from torch import Tensor

from controllers.transition import Transition
from worldmodel.draws import weighted
from worldmodel.tuples import combine


class Replay:
    """The latest `capacity` batches, each pair of twins drawn by its error ** `exponent`.

    The importance weights correct for that in full. Otherwise the steps that were lucky or
    unlucky would count for more than they should, and bias the values.
    """

    def __init__(self, capacity: int, exponent: float) -> None:
        self.capacity, self.exponent, self.added, self.filled = capacity, exponent, 0, 0

    def add(self, batch: Transition) -> None:
        batch = combine(lambda part: part.unflatten(0, (-1, 2)), batch)
        size = len(batch.action)
        if not self.added:
            rows = self.capacity * size
            self.store = combine(lambda part: part.new_empty(rows, *part.shape[1:]), batch)
            self.priority = torch.ones(rows)
        place = slice(start := self.added % self.capacity * size, start + size)
        combine(lambda stored, part: stored[place].copy_(part), self.store, batch)
        # A step is replayed about twice, so the paper's top priority would crowd out the rest.
        self.priority[place] = self.priority[: max(size, self.filled)].mean()
        self.added += 1
        self.filled = min(self.added, self.capacity) * size

    def sample(self, n: int) -> tuple[Transition, Tensor, Tensor]:
        """n pairs of steps, their places, and importance weights that average 1."""
        priority = self.priority[: self.filled]
        # The floor bounds the weights, and keeps every step in reach.
        priority = priority + (0.25 * priority.mean() + 1e-12)
        total = priority.cumsum(0)
        index = weighted(total, n)
        batch = combine(lambda part: part.index_select(0, index).flatten(0, 1), self.store)
        return batch, index, total[-1] / self.filled / priority[index]

    def note_errors(self, index: Tensor, errors: Tensor) -> None:
        self.priority[index] = errors.detach().abs() ** self.exponent
