"""Off-policy estimators as pure, differentiable functions (Jiang and Li, 2016; Thomas and
Brunskill, 2016).

Each takes `counts` [..., B], how many times each episode is drawn, and returns one estimate for
each draw. A bootstrap is then one matrix product, renormalised within each resample.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from worldmodel.networks import pick


@dataclass(frozen=True)
class Trajectories:
    """B episodes of T steps. Every tensor is [B, T], and zero after an episode's end.

    A finished episode so keeps its last weight in every later step's denominator, as it must.
    """

    log_ratio: Tensor
    """log target(a | s) - log behaviour(a | s) of the logged action."""
    reward: Tensor
    q: Tensor
    """The target policy's Q of the logged action."""
    v: Tensor
    """The target policy's value of the state."""
    discount: float

    def __post_init__(self) -> None:
        shapes = {part.shape for part in (self.log_ratio, self.reward, self.q, self.v)}
        if len(shapes) > 1 or self.reward.ndim != 2:
            raise ValueError(f"Expected four tensors of one shape [B, T], not {shapes}")

    @cached_property
    def discounts(self) -> Tensor:
        return self.discount ** torch.arange(self.reward.shape[1], dtype=self.reward.dtype)

    @cached_property
    def returns(self) -> Tensor:
        return self.reward @ self.discounts

    @cached_property
    def surprise(self) -> Tensor:
        """How much better each step went than Q expected: the temporal-difference error."""
        return self.reward - self.q + self.discount * F.pad(self.v[:, 1:], (0, 1))

    @cached_property
    def log_weight(self) -> Tensor:
        return self.log_ratio.cumsum(dim=1)

    @cached_property
    def relative_weight(self) -> Tensor:
        """Weights over each step's largest, which cannot overflow however long the episodes."""
        return (self.log_weight - self.log_weight.detach().amax(0).nan_to_num(neginf=0)).exp()

    @cached_property
    def robust_returns(self) -> Tensor:
        """[B] Each episode's doubly robust estimate."""
        weight = self.log_weight.exp()
        return (weight * (self.reward - self.q) + _before(weight) * self.v) @ self.discounts

    @cached_property
    def capped(self) -> "Trajectories":
        """The same episodes, with ratios lowered to keep each weight within sqrt(B)."""
        excess = (self.log_weight - math.log(len(self.reward)) / 2).clamp(min=0)
        return replace(self, log_ratio=self.log_ratio - F.pad(excess, (1, 0)).diff(dim=1))


def weighted_mean(values: Tensor, weight: Tensor | None, counts: Tensor | None) -> Tensor:
    """The mean over episodes of values [B] or [B, T]. NaN where the weights sum to zero."""
    counts = values.new_ones(len(values)) if counts is None else counts
    if weight is None:
        return counts @ values / counts.sum(-1)
    return counts @ (weight * values) / (counts @ weight)


def _before(weight: Tensor) -> Tensor:
    """The weight of the step before, which is 1 at the first."""
    return F.pad(weight[:, :-1], (1, 0), value=1.0)


def importance_sampling(x: Trajectories, counts: Tensor | None = None) -> Tensor:
    return weighted_mean(x.log_weight[:, -1].exp() * x.returns, None, counts)


def wis(x: Trajectories, counts: Tensor | None = None) -> Tensor:
    """Weighted importance sampling."""
    return weighted_mean(x.returns, x.relative_weight[:, -1], counts)


def pdis(x: Trajectories, counts: Tensor | None = None) -> Tensor:
    """Per-decision importance sampling."""
    return weighted_mean((x.log_weight.exp() * x.reward) @ x.discounts, None, counts)


def cwpdis(x: Trajectories, counts: Tensor | None = None) -> Tensor:
    """Consistent weighted per-decision importance sampling."""
    return weighted_mean(x.reward, x.relative_weight, counts) @ x.discounts


def dr(x: Trajectories, counts: Tensor | None = None) -> Tensor:
    """Doubly robust."""
    return weighted_mean(x.robust_returns, None, counts)


def wdr(x: Trajectories, counts: Tensor | None = None) -> Tensor:
    """Weighted doubly robust: DR with each step's weights divided by their mean."""
    # The next step's value carries this step's weight, so one weighted mean serves both.
    correction = weighted_mean(x.surprise, x.relative_weight, counts) @ x.discounts
    return weighted_mean(x.v[:, 0], None, counts) + correction


def capped_wdr(x: Trajectories, counts: Tensor | None = None) -> Tensor:
    """WDR with no weight above the square root of the number of episodes (Ionides, 2008).

    One freak episode cannot then carry the estimate. The price is some of Q's error, which
    vanishes as the logs grow.
    """
    return wdr(x.capped, counts)


ESTIMATORS = {
    "is": importance_sampling,
    "wis": wis,
    "pdis": pdis,
    "cwpdis": cwpdis,
    "dr": dr,
    "wdr": wdr,
}


LARGEST_RATIO = 50.0
"""Checks that steer training or shrink fitted values, and give no estimate, clip ratios here."""


def effective_size(weight: Tensor) -> Tensor:
    """(sum w)^2 / sum w^2 over the first axis: how many equal episodes the weights are worth."""
    return (weight.sum(0).square() / weight.square().sum(0)).nan_to_num(0)


def one_step_dr(
    policy: Tensor, q: Tensor, action: Tensor, propensity: Tensor, realised: Tensor
) -> Tensor:
    """[N] The doubly robust value of following `policy` [N, A] for one step only.

    `realised` is the reward plus the next value. No ratios are multiplied, so the variance is
    low; but states stay distributed as logged, so it guides training and gives no verdict.
    """
    return (policy * q).sum(-1) + pick(policy, action) / propensity * (realised - pick(q, action))
