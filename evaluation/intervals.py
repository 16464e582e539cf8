"""95% intervals by bootstrap over groups."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from worldmodel.devices import seeded

Statistic = Callable[[Tensor], Tensor]
"""From how often each episode is drawn [..., B] to an estimate [...]."""
FEWEST_GROUPS, GROUPS_PER_TURN = 5, 200
CHUNK_CELLS, FEWEST_AT_ONCE, MOST_AT_ONCE = 500_000, 8, 250


class Interval(NamedTuple):
    """None stands for a figure that the logs cannot support."""

    value: float | None
    low: float | None = None
    high: float | None = None

    def widened(self, other: "Interval") -> "Interval":
        """The same value, with an interval that covers the other one too."""
        if self.low is None or self.high is None or other.low is None or other.high is None:
            return Interval(self.value)
        return Interval(self.value, min(self.low, other.low), max(self.high, other.high))

    def blurred(self, other: "Interval") -> "Interval":
        """With an independent error added, whose 95% margin is that of the other interval."""
        value, low, high = self
        if value is None or low is None or high is None or other.low is None or other.high is None:
            return Interval(value)
        margin = (other.high - other.low) / 2
        below, above = (math.hypot(end - value, margin) for end in (low, high))
        return Interval(value, value - below, value + above)

    @property
    def sign(self) -> int:
        """1 if the whole interval is above zero, -1 if it is below, and otherwise 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > 0) - (self.high < 0)


def with_gains(statistics: Mapping[str, Statistic], logged: Statistic) -> dict[str, Statistic]:
    """Each statistic, its gain as `NAME gain`, and `logged`. None is computed twice for a draw."""
    # A tensor is hashed by its identity.
    own = {name: lru_cache(1)(one) for name, one in {**statistics, "logged": logged}.items()}

    def gain(name: str) -> Statistic:
        return lambda counts: own[name](counts) - own["logged"](counts)

    return {**own} | {f"{name} gain": gain(name) for name in statistics}


def bootstrap(
    statistics: Mapping[str, Statistic], group: Tensor, resamples: int = 2000, seed: int = 0
) -> dict[str, Interval]:
    """An interval for each statistic, all from the same resamples of the episodes' groups [B].

    Percentile intervals are too narrow when a few groups carry most of the variance, as they do
    under importance weights. So each is widened to cover a Student interval, whose degrees of
    freedom count the groups that really carry it (Satterthwaite's approximation).
    """
    distinct, member = group.unique(return_inverse=True)
    n, generator = len(distinct), seeded(seed)
    is_own_group = member.equal(torch.arange(len(member)))
    draws: dict[str, list[Tensor]] = {name: [] for name in statistics}
    for counts in _resampled(
        n, resamples, min(MOST_AT_ONCE, max(FEWEST_AT_ONCE, CHUNK_CELLS // len(group))), generator
    ):
        counts = counts if is_own_group else counts[:, member]
        for name, statistic in statistics.items():
            draws[name].append(statistic(counts).clone())
    return {name: _interval(statistics[name], torch.cat(draws[name]), member) for name in draws}


def _resampled(n: int, resamples: int, most: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Chunks [up to most, n] of how often each of n groups is drawn.

    Drawing is the slow part, so with many groups each draw is also rotated. A rotation of a
    resample is a resample, and a few of them are all but independent.
    """
    turns = max(1, n // GROUPS_PER_TURN)
    at_once = max(1, most // turns)
    reused = torch.empty(most, n, dtype=torch.float64)  # Fresh memory costs more than the products.
    for chunk in torch.arange(resamples).split(at_once * turns):
        drawn = torch.randint(n, (-(-len(chunk) // turns), n), generator=generator)
        ones = torch.ones(drawn.shape, dtype=torch.float64)
        counts = torch.zeros_like(ones).scatter_add_(1, drawn, ones)
        turned = counts.repeat(1, 2).unfold(1, n, n // turns)[:, :turns]
        for part in turned.flatten(0, 1)[: len(chunk)].split(most):
            yield reused[: len(part)].copy_(part)


def _interval(statistic: Statistic, draws: Tensor, member: Tensor) -> Interval:
    n = int(member.max()) + 1
    with torch.enable_grad():
        counts = torch.ones(n, dtype=torch.float64, requires_grad=True)
        estimate = statistic(counts[member])
        (influence,) = torch.autograd.grad(estimate, counts)
    if not estimate.isfinite():
        return Interval(None)
    value, usable = estimate.item(), draws[draws.isfinite()]
    if n < FEWEST_GROUPS or len(usable) < 0.99 * len(draws):
        return Interval(value)
    share = (influence / influence.abs().max()).square()
    freedom = (2 * share.sum().square() / share.square().sum()).nan_to_num(n).clamp(max=n - 1)
    half = _student_quantile(freedom.item()) * usable.std().item() * (n / (n - 1)) ** 0.5
    low, high = usable.quantile(usable.new_tensor([0.025, 0.975])).tolist()
    return (
        Interval(value, min(low, value - half), max(high, value + half))
        if half < torch.inf
        else Interval(value)
    )


def _student_quantile(freedom: float) -> float:
    """The 97.5% point of Student's t by Fisher's expansion: within 1% from 2 degrees of freedom."""
    return sum(
        c / freedom**i for i, c in enumerate([1.959964, 2.372272, 2.822499, 2.555850, 1.589534])
    )
