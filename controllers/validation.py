"""Low-variance checks of a controller against logs that it was not trained on."""

from torch import Tensor

from evaluation.estimators import one_step_dr
from worldmodel.beliefs import Beliefs

LARGEST_RATIO = 50.0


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


def borne_out(logs: Beliefs, q: Tensor, policy: Tensor) -> Tensor:
    """From 0 to 1: how surely the critic's advantages show in what really followed.

    A score test: do logged actions with a high predicted advantage have a high realised one?
    Effects that the model only imagined do not. Trust rises as the score goes from 1.5 to 2.5
    standard errors.
    """
    episodes, practice = logs.episodes, logs.practice
    usual = (practice * q).sum(-1)
    predicted = q - usual[:, None]
    # Squashed, because the largest predictions are the least sure and would drown out the rest.
    squashed = (predicted / logs.logged(predicted).square().mean().sqrt()).tanh()
    score = logs.logged(squashed - (practice * squashed).sum(-1, keepdim=True))
    realised = logs.targets(q, policy, trace=0.0) - usual[: episodes.n_rows]
    # The scatter is taken about zero, so a handful of groups can never look significant.
    totals = by_group(score * realised * episodes.acted, logs)
    return (totals.sum() / totals.norm() - 1.5).nan_to_num(0).clamp(0, 1)
