"""How far to trust what the logs say about one cell and action."""

import torch
from torch import Tensor

from controllers.planning import Controller
from worldmodel.beliefs import Beliefs

PSEUDO_COUNTS = [1e4, 1600, 400, 200, 100, 50, 25]


def choose_pseudo_count(train: tuple[Tensor, Tensor], validation: tuple[Tensor, Tensor]) -> float:
    """The shrinkage at which each pair's mean training error best predicts validation errors.

    Each argument holds the errors [N] and the index of their cell and action [N].
    """
    (error, pair), (held_out, held_out_pair) = train, validation
    size = int(torch.cat([pair, held_out_pair]).max()) + 1
    total, count = pair.bincount(error, size), pair.bincount(minlength=size)
    candidates = torch.tensor(PSEUDO_COUNTS)[:, None]
    guess = total[held_out_pair] / (count[held_out_pair] + candidates)
    return PSEUDO_COUNTS[(held_out - guess).square().sum(-1).argmin()]


def errors_by_pair(controller: Controller, logs: Beliefs) -> tuple[Tensor, Tensor]:
    """The critic's one-step error at each recorded action, and its cell and action as one index."""
    episodes, (q, policy) = logs.episodes, controller.read(logs)
    error = logs.targets(q, policy, trace=0.0) - logs.logged(q)
    pair = logs.situation.cell[: episodes.n_rows] * q.shape[1] + episodes.action
    return error[episodes.acted], pair[episodes.acted]
