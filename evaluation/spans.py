"""Sums and weighted means over episodes of any lengths. A long one does not pad the rest."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from worldmodel.logs.episodes import offsets_of

THINNING = 4
"""A band of steps ends once its episodes outnumber those still running by this factor."""


class Band(NamedTuple):
    """A run of t steps, and the b episodes that reach the first of them."""

    episodes: Tensor
    rows: Tensor
    """[b, t] Held at an episode's last."""
    inside: Tensor
    """[b, t]"""


class Spans:
    """B episodes, laid end to end as N steps. Values are [N], or [B, T] if all have T steps."""

    def __init__(self, lengths: Tensor) -> None:
        self.lengths, self.longest = lengths, int(lengths.max())
        offsets, self.episode = offsets_of(lengths), torch.repeat_interleave(lengths)
        self.first_rows, self.last_rows = offsets[:-1], offsets[1:] - 1
        self.step = torch.arange(len(self.episode)) - offsets[self.episode]

    @classmethod
    def padded(cls, values: Tensor) -> "Spans":
        return cls(torch.full(values.shape[:1], values.shape[1]))

    def __len__(self) -> int:
        return len(self.lengths)

    def first(self, values: Tensor) -> Tensor:
        return values.flatten()[self.first_rows]

    def last(self, values: Tensor) -> Tensor:
        return values.flatten()[self.last_rows]

    def before(self, values: Tensor, fill: float) -> Tensor:
        """Each step's value of the step before, or `fill` at the first."""
        return values.flatten().roll(1).index_fill(0, self.first_rows, fill).view(values.shape)

    def after(self, values: Tensor) -> Tensor:
        return values.flatten().roll(-1).index_fill(0, self.last_rows, 0).view(values.shape)

    def total(self, values: Tensor, discount: float = 1.0) -> Tensor:
        """[B]"""
        discounted = values.flatten() * discount ** self.step.to(values.dtype)
        return values.new_zeros(len(self)).index_add(0, self.episode, discounted)

    def cumsum(self, values: Tensor) -> Tensor:
        """Within each episode."""
        flat, sums = values.flatten(), values.new_zeros(values.numel())
        for band in self.bands:
            earlier = sums[band.rows[:, :1] - 1] if band is not self.bands[0] else 0
            own = earlier + flat[band.rows].masked_fill(~band.inside, 0).cumsum(1)
            sums = sums.index_put((band.rows[band.inside],), own[band.inside])
        return sums.view(values.shape)

    @cached_property
    def bands(self) -> list[Band]:
        running, bands, start = self.step.bincount(), [], 0
        while start < self.longest:
            stop = int((running * THINNING > running[start]).sum())
            episodes = (self.lengths > start).nonzero()[:, 0]
            rows = self.first_rows[episodes, None] + torch.arange(start, stop)
            last = self.last_rows[episodes, None]
            bands.append(Band(episodes, rows.minimum(last), rows <= last))
            start = stop
        return bands


class Weighed(NamedTuple):
    """A band's weights, over each step's largest so that none overflows."""

    band: Band
    own: Tensor
    """[b, t]"""
    others: Tensor
    """[B] Of the episodes that finished before the band. At a step they count `scale` times."""
    scale: Tensor
    """[t]"""


class StepWeights:
    """Each episode's weight at every step. Once it has finished, it keeps the `final` one [B]."""

    def __init__(self, spans: Spans, log_weight: Tensor, final: Tensor | None = None) -> None:
        """Both are logarithms. Without `final`, only the episodes that still run have weight."""
        flat, self.parts = log_weight.flatten(), list[Weighed]()
        final = flat.new_full((len(spans),), -torch.inf) if final is None else final
        for band in spans.bands:
            own = torch.where(band.inside, flat[band.rows], final[band.episodes, None])
            others = final.index_fill(0, band.episodes, -torch.inf)
            most = others.detach().max()
            top = own.detach().amax(0).maximum(most).nan_to_num(neginf=0)
            relative = own - top, others - most.nan_to_num(neginf=0), most - top
            self.parts.append(Weighed(band, *(part.exp() for part in relative)))

    def mean(self, values: Tensor, counts: Tensor | None = None, fill: float = 0.0) -> Tensor:
        """[..., T] For `counts` [..., B]. Finished episodes have the value `fill`.

        It is NaN at a step where no episode has weight.
        """
        means = []
        for band, own, others, scale in self.parts:
            counts = torch.ones_like(others) if counts is None else counts
            drawn, weighted = (
                counts,
                own * values.flatten()[band.rows].masked_fill(~band.inside, fill),
            )
            if len(band.episodes) < len(others):  # Those that have finished count as one more.
                drawn = torch.cat([counts[..., band.episodes], (counts @ others)[..., None]], -1)
                own, weighted = (
                    torch.cat([own, scale[None]]),
                    torch.cat([weighted, fill * scale[None]]),
                )
            means.append(drawn @ weighted / (drawn @ own))
        return torch.cat(means, -1)

    def sizes(self) -> Tensor:
        """[T] Each step's effective sample size."""
        sizes = [
            (own.sum(0) + scale * others.sum()).square()
            / (own.square().sum(0) + scale.square() * others.square().sum())
            for _, own, others, scale in self.parts
        ]
        return torch.cat(sizes).nan_to_num(0)
