"""Low-variance checks of a controller against logs that it was not trained on."""

import torch
from torch import Tensor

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


def gain_by_step(logs: Beliefs, q: Tensor, policy: Tensor, baseline: Tensor) -> Tensor:
    """[N] The doubly robust gain from following `policy`, not `baseline`, at that one step."""
    episodes, change = logs.episodes, policy - baseline
    error = logs.targets(q, policy, trace=0.0) - logs.logged(q)
    ratio = logs.logged(change) / logs.propensity.clamp(min=1 / LARGEST_RATIO)
    gain = (change * q).sum(-1)[: episodes.n_rows] + ratio * error
    return logs.discount**episodes.step * gain


def borne_out(logs: Beliefs, q: Tensor, policy: Tensor) -> Tensor:
    """From 0 to 1: how surely the critic's advantages show in what really followed.

    Realised advantage is regressed on predicted advantage over the logged actions. Effects that
    the model only imagined have no slope. Trust rises as the slope goes from 1.3 to 2.3 standard
    errors above zero.
    """
    episodes = logs.episodes
    usual = (logs.practice * q).sum(-1)[: episodes.n_rows]
    predicted = (logs.logged(q) - usual) * episodes.acted
    realised = logs.targets(q, policy, trace=0.0) - usual
    energy = predicted.square().sum()
    slope = (predicted * realised).sum() / energy
    residual = by_group(predicted * (realised - slope * predicted), logs)
    # Few groups understate their own scatter, and a single one shows none.
    error = (
        residual.norm() / energy * len(residual) / torch.tensor(len(residual) - 3.0).clamp(min=0)
    )
    return (slope / error - 1.3).nan_to_num(0).clamp(0, 1)
