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

from evaluation.spans import Spans, StepWeights
from worldmodel.networks import pick


@dataclass(frozen=True)
class Trajectories:
    """B episodes of up to T steps. Every tensor is [B, T], and zero after an episode's end.

    With `ragged`, they are [N] instead, and hold no padding. Either way a finished episode keeps
    its last weight in every later step's denominator, as it must.
    """

    log_ratio: Tensor
    """log target(a | s) - log behaviour(a | s) of the logged action."""
    reward: Tensor
    q: Tensor
    """The target policy's Q of the logged action."""
    v: Tensor
    """The target policy's value of the state."""
    discount: float
    ragged: Spans | None = None

    def __post_init__(self) -> None:
        shapes = {part.shape for part in (self.log_ratio, self.reward, self.q, self.v)}
        if self.ragged and shapes != {self.ragged.step.shape}:
            raise ValueError(f"Expected four tensors with an entry for each step, not {shapes}")
        if not self.ragged and (len(shapes) > 1 or self.reward.ndim != 2):
            raise ValueError(f"Expected four tensors of one shape [B, T], not {shapes}")

    @cached_property
    def spans(self) -> Spans:
        return self.ragged or Spans.padded(self.reward)

    @cached_property
    def discounts(self) -> Tensor:
        return self.discount ** torch.arange(self.spans.longest, dtype=self.reward.dtype)

    @cached_property
    def returns(self) -> Tensor:
        return self.spans.total(self.reward, self.discount)

    @cached_property
    def surprise(self) -> Tensor:
        """How much better each step went than Q expected: the temporal-difference error."""
        return self.reward - self.q + self.discount * self.spans.after(self.v)

    @cached_property
    def log_weight(self) -> Tensor:
        return self.spans.cumsum(self.log_ratio)

    @cached_property
    def final_log_weight(self) -> Tensor:
        """[B] Of each whole episode."""
        return self.spans.last(self.log_weight)

    @cached_property
    def final_weight(self) -> Tensor:
        """[B] Over the largest, which cannot overflow however long the episodes."""
        log_weight = self.final_log_weight
        return (log_weight - log_weight.detach().max().nan_to_num(neginf=0)).exp()

    @cached_property
    def weights(self) -> StepWeights:
        return StepWeights(self.spans, self.log_weight, self.final_log_weight)

    @cached_property
    def reaching(self) -> StepWeights:
        """The weights of the step before, which are 1 at the first."""
        return StepWeights(self.spans, self.spans.before(self.log_weight, 0), self.final_log_weight)

    @property
    def relative_weight(self) -> Tensor:
        """[B, T] Of padded episodes: the weights over each step's largest."""
        (only,) = self.weights.parts
        return only.own

    @cached_property
    def weighted_returns(self) -> Tensor:
        """[B] Each episode's per-decision estimate."""
        return self.spans.total(self.log_weight.exp() * self.reward, self.discount)

    @cached_property
    def robust_returns(self) -> Tensor:
        """[B] Each episode's doubly robust estimate."""
        weight = self.log_weight.exp()
        steps = weight * (self.reward - self.q) + self.spans.before(weight, 1) * self.v
        return self.spans.total(steps, self.discount)

    @cached_property
    def capped(self) -> "Trajectories":
        """The same episodes, with ratios lowered to keep each weight within sqrt(B)."""
        excess = (self.log_weight - math.log(len(self.spans)) / 2).clamp(min=0)
        return replace(self, log_ratio=self.log_ratio - (excess - self.spans.before(excess, 0)))


def weighted_mean(values: Tensor, weight: Tensor | None, counts: Tensor | None) -> Tensor:
    """The mean over episodes of values [B]. NaN where the weights sum to zero."""
    counts = values.new_ones(len(values)) if counts is None else counts
    if weight is None:
        return counts @ values / counts.sum(-1)
    return counts @ (weight * values) / (counts @ weight)


def importance_sampling(x: Trajectories, counts: Tensor | None = None) -> Tensor:
    return weighted_mean(x.final_log_weight.exp() * x.returns, None, counts)


def wis(x: Trajectories, counts: Tensor | None = None) -> Tensor:
    """Weighted importance sampling."""
    return weighted_mean(x.returns, x.final_weight, counts)


def pdis(x: Trajectories, counts: Tensor | None = None) -> Tensor:
    """Per-decision importance sampling."""
    return weighted_mean(x.weighted_returns, None, counts)


def cwpdis(x: Trajectories, counts: Tensor | None = None) -> Tensor:
    """Consistent weighted per-decision importance sampling."""
    return x.weights.mean(x.reward, counts) @ x.discounts


def dr(x: Trajectories, counts: Tensor | None = None) -> Tensor:
    """Doubly robust."""
    return weighted_mean(x.robust_returns, None, counts)


def wdr(x: Trajectories, counts: Tensor | None = None) -> Tensor:
    """Weighted doubly robust: DR with each step's weights divided by their mean."""
    # The next step's value carries this step's weight, so one weighted mean serves both.
    correction = x.weights.mean(x.surprise, counts) @ x.discounts
    return weighted_mean(x.spans.first(x.v), None, counts) + correction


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
