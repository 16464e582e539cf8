"""The figures behind a verdict's doubts."""

import torch
from torch import Tensor

from evaluation.estimators import Trajectories
from evaluation.evidence import Evidence


def rewarded_size(x: Trajectories) -> float:
    """Each step's effective sample size, averaged by how much the policy earns or loses there.

    The whole-episode size understates the evidence when most episodes are decided early.
    """
    stake = x.discounts * x.weights.mean(x.reward.abs()).nan_to_num()
    sizes = x.weights.sizes()
    return float(sizes @ stake / stake.sum() if stake.any() else sizes[-1])


def unsupported_actions(evidence: Evidence, x: Trajectories, behaviour: Tensor) -> float:
    """The policy's expected extra actions per episode among those rare in `behaviour` [N, A]."""
    episodes = evidence.episodes
    # So rare that the held-out episodes hold about ten such choices, or fewer.
    rare = min(max(10 / episodes.n_rows, 1e-3), 0.1 / behaviour.shape[1])
    extra = (evidence.policy[: episodes.n_rows] - behaviour).clamp(min=0) * (behaviour < rare)
    return float(x.reaching.mean(extra.sum(-1) * evidence.followed).nan_to_num() @ x.discounts)


def weight_drift(x: Trajectories) -> float:
    """How far the ratios of an episode sum above their count, less three standard errors.

    With the right propensities a ratio averages at most 1, so a positive figure shows wrong ones.
    """
    excess = x.spans.total(x.log_ratio.exp() - 1, x.discount)
    return float(excess.mean() - 3 * excess.std(correction=0) / len(excess) ** 0.5)


def total_drift(weights: Tensor) -> float:
    """The same for C-PDIS's whole weights [E], which average 1 exactly, in tenths of that mean.

    C-PDIS is not normalised, so it is off by as much as its weights are.
    """
    error = 3 * weights.std(correction=0) / len(weights) ** 0.5
    return float(10 * ((weights.mean() - 1).abs() - error))


def imputed_share(evidence: Evidence) -> float:
    """How much of the rewards is missing, counting each term by its usual size."""
    episodes = evidence.episodes
    size = episodes.reward.abs()
    usual = torch.where(
        episodes.ends[:, None], size[episodes.ends].nanmean(0), size[~episodes.ends].nanmean(0)
    )
    usual = torch.where(usual.isnan(), size.nanmean(0), usual)
    if usual.isnan().any():
        return float(size.isnan().any(1).float().mean())
    return float((usual * size.isnan()).sum() / usual.sum().clamp(min=1e-30))
