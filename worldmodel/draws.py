"""Random choices, as whole batches."""

import torch
from torch import Tensor

from worldmodel.devices import CPU, moved, on


def sample(probabilities: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """One index from each distribution on the last axis. Several times faster than multinomial."""
    return quantile(probabilities, torch.rand(probabilities.shape[:-1], generator=generator))


def quantile(probabilities: Tensor, share: Tensor) -> Tensor:
    """The index at which each distribution on the last axis passes this share of its total."""
    cumulative = probabilities.detach().cumsum(-1)
    index = torch.searchsorted(cumulative, share[..., None] * cumulative[..., -1:], right=True)
    return index.squeeze(-1).clamp(max=cumulative.shape[-1] - 1)


def scattered(n: int, dimensions: int) -> Tensor:
    """[n, dimensions] Fixed points that cover the unit cube evenly."""
    with on(CPU):
        points = torch.quasirandom.SobolEngine(dimensions).draw(n)
    return moved(points)


def weighted(totals: Tensor, *shape: int) -> Tensor:
    """[*shape] Indices, each as likely as its weight, from the running totals of the weights.

    Totals [M, N] give a row of draws each.
    """
    points = torch.rand(*shape, dtype=totals.dtype) * totals[..., -1:]
    return torch.searchsorted(totals, points)


def resampled(group: Tensor, members: int) -> Tensor:
    """[M, N] A Bayesian bootstrap: each member weighs each group of rows by a draw of its own."""
    distinct, index = group.unique(return_inverse=True)
    drawn = torch.empty(members, len(distinct), dtype=torch.float64).exponential_()
    return (drawn if members > 1 else torch.ones_like(drawn))[:, index]
