"""Sharper propensities for a given policy, whose ratios nothing keeps near 1.

A learned policy is built on the model's copy of practice, so errors in the copy mostly cancel in
its ratios. A given policy's do not, and compound over an episode. So the copy is corrected from
two more sources: what other groups did at like rows, and the given probabilities, which often
know things that practice knew.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from worldmodel.dynamics.prototypes import find_prototypes, nearest
from worldmodel.logs.episodes import Episodes
from worldmodel.networks import NEVER, mlp
from worldmodel.training import minimise

MOST_CELLS = 1024
UPDATES = 600
PAIRS_PER_BATCH = 8192


def choices_at_like_rows(episodes: Episodes, known: Tensor, n_actions: int) -> Tensor:
    """[N, A] How often other groups took each action in the cell of each row [N, V]."""
    cell = nearest(known, find_prototypes(known, min(MOST_CELLS, 1 + len(known) // 8)))
    taken = F.one_hot(episodes.action.clamp(min=0), n_actions).float() * episodes.acted[:, None]

    def totals(key: Tensor) -> Tensor:
        distinct, index = key.unique(return_inverse=True)
        return taken.new_zeros(len(distinct), n_actions).index_add(0, index, taken)[index]

    return totals(cell) - totals(episodes.group[episodes.episode] * MOST_CELLS + cell)


def stack(episodes: Episodes, copy: Tensor, counts: Tensor, policy: Tensor) -> Tensor:
    """[N, A] Propensities from the three sources [N, A], by one small network for all actions.

    Half the groups fit it for the other half.
    """
    n_actions = copy.shape[1]

    def logits(network: torch.nn.Module, rows: Tensor) -> Tensor:
        model, count, given = copy[rows].float(), counts[rows], policy[rows]
        total = count.sum(-1, keepdim=True).expand_as(count)
        local = (count + 2 * model) / (total + 2)
        # The floor of a policy with random draws says little, and hides its ranking.
        above_floor = given - given.amin(-1, keepdim=True)
        chances = [model, local, given, above_floor]
        logs = [(chance + 1e-4).log() for chance in chances]
        features = [*(log / 4 + 1 for log in logs), *chances, total.log1p() / 3 - 1]
        output = network(torch.stack(features, dim=-1))
        change = output[..., 0] + (output[..., 1:] * torch.stack(logs, -1)).sum(-1)
        return (logs[0] + change).masked_fill(model == 0, NEVER)

    def loss(network: torch.nn.Module, rows: Tensor) -> Tensor:
        return F.cross_entropy(logits(network, rows), episodes.action[rows])

    stacked = copy.clone()
    half = (episodes.group.unique(return_inverse=True)[1] % 2 == 0)[episodes.episode]
    batch_rows = max(32, PAIRS_PER_BATCH // n_actions)
    for part in (half, ~half):
        fitted_on = (~part & episodes.acted).nonzero()[:, 0]
        if not len(fitted_on):
            continue
        network = mlp(9, 16, 5)
        for parameter in network[-1].parameters():
            torch.nn.init.zeros_(parameter)
        batches = fitted_on[torch.randint(len(fitted_on), (UPDATES, batch_rows))]
        minimise(partial(loss, network), batches.unbind(), network, 2e-2, weight_decay=0.01)
        for rows in part.nonzero()[:, 0].split(8 * batch_rows):
            stacked[rows] = logits(network, rows).detach().double().softmax(-1).clamp(min=1e-7)
    return stacked * (copy > 0)
