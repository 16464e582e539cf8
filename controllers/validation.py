"""Low-variance checks of a controller against logs that it was not trained on."""

from typing import NamedTuple

import torch
from torch import Tensor

from evaluation.estimators import LARGEST_RATIO, one_step_dr
from worldmodel.beliefs import Beliefs
from worldmodel.networks import ridge
from worldmodel.rule import Rule, average_out

NO_TRUST, SHOWN, FULL_TRUST = 0.5, 1.0, 2.5
"""In standard errors. Trust grows from the first to the last. A column must pass the second."""


def by_group(values: Tensor, logs: Beliefs) -> Tensor:
    """[N] to [G]: the total of each independent group."""
    group = logs.episodes.group.unique(return_inverse=True)[1]
    return group.bincount(logs.episodes.total(values))


def mean_and_error(values: Tensor, logs: Beliefs) -> tuple[Tensor, Tensor]:
    """The mean over episodes of the total of values [N], and its standard error over groups."""
    episodes = logs.episodes
    mean = values.sum() / len(episodes)
    residual = by_group(values - mean * (episodes.step == 0), logs)
    return mean, residual.norm() / len(episodes)


def gain_by_step(logs: Beliefs, q: Tensor, policy: Tensor, other: Tensor) -> Tensor:
    """[N] The doubly robust gain from following `other` at one step, and `policy` after it.

    q holds the values of `policy`.
    """
    episodes, n = logs.episodes, logs.episodes.n_rows
    propensity = logs.propensity.clamp(min=1 / LARGEST_RATIO)
    logged = q[:n], episodes.action, propensity, logs.targets(q, policy, trace=0.5)
    gain = one_step_dr(other[:n], *logged) - one_step_dr(policy[:n], *logged)
    return logs.discount**episodes.step * gain


class Earlier(NamedTuple):
    """The policy before fine-tuning, and a critic to compare it with later ones.

    That critic never sees the decision gradient, since one that it led astray would approve.
    """

    logs: Beliefs
    q: Tensor
    follows: Tensor
    """[N + E, A] The policy that q values."""
    policy: Tensor

    @classmethod
    def of(cls, logs: Beliefs, q: Tensor, policy: Tensor) -> "Earlier":
        return cls(logs, q, policy, policy)

    @torch.no_grad()
    def gain_of(self, rule: Rule) -> tuple[Tensor, Tensor]:
        """A later rule's gain on the validation logs, and its standard error."""
        later, earlier = (
            gain_by_step(self.logs, self.q, self.follows, policy)
            for policy in (self.logs.apply(rule), self.policy)
        )
        return mean_and_error(later - earlier, self.logs)


def risk(logs: Beliefs, value: Tensor) -> Tensor:
    """[N] How far the remaining return typically is from the `value` [N + E] of rows like each.

    The noise of one step would not do. Before an outcome is known, what a step realises is only
    the critic's own next value, so those steps look the surest and prove the least.
    """
    n, discount = logs.episodes.n_rows, logs.discount
    errors = logs.reward + discount * logs.goes_on * value[logs.following] - value[:n]
    inputs, size = logs.situation.belief[:n], logs.episodes.accumulate(errors, discount).abs()
    size = (size + 0.02 * size.mean() + 1e-12).log()
    inputs = inputs - inputs.mean(0)
    fitted = (inputs @ ridge(inputs, size[:, None], penalty=1000.0))[:, 0].exp()
    return fitted + 0.05 * fitted.mean()


def borne_out(logs: Beliefs, q: Tensor, realised: Tensor, usual: Tensor, noise: Tensor) -> Tensor:
    """By how many standard errors the advantages q - usual [N + E, A] show in what followed.

    A score test: do logged actions with a high predicted advantage have a high realised value
    [N]? Effects that the model only imagined do not. Each row counts in units of its `noise`
    [N], or a few risky ones would hide what all the others show.
    """
    predicted = (q - usual)[: len(noise)] / noise[:, None]
    # Squashed, because the largest predictions are the least sure and would drown out the rest.
    squashed = (predicted / logs.logged(predicted).square().mean().sqrt()).tanh()
    score = logs.logged(squashed - (logs.practice[: len(noise)] * squashed).sum(-1, keepdim=True))
    totals = by_group(score * (realised - logs.logged(usual)) / noise * logs.episodes.acted, logs)
    # The scatter is taken about zero, so G groups can show at most sqrt(G) standard errors.
    return (totals.sum() / totals.norm()).nan_to_num(0)


def restraint(
    logs: Beliefs, q: Tensor, policy: Tensor, shape: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """The rule's trust, and which action columns [len(shape)] it should leave to practice."""
    realised, columns = logs.targets(q, policy, trace=0.0), list(range(len(shape)))

    def without(columns: list[int]) -> Tensor:
        return average_out(q, logs.practice, shape, columns)[0]

    usual = without(columns)
    noise = risk(logs, usual[:, 0])
    shown = torch.stack(
        [borne_out(logs, q, realised, without([c]), noise) > SHOWN for c in columns]
    )
    left = ~shown & shown.any()
    score = borne_out(logs, without([c for c in columns if left[c]]), realised, usual, noise)
    # A sharp threshold would throw a real gain away whenever the validation split is unlucky.
    return ((score - NO_TRUST) / (FULL_TRUST - NO_TRUST)).clamp(0, 1).square(), left
