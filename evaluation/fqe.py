"""Fitted Q evaluation on beliefs: a policy's action values, learned from logged steps."""

import copy

import torch
from torch import Tensor

from worldmodel.beliefs import Beliefs
from worldmodel.networks import ActionValues, pick, take
from worldmodel.progress import track
from worldmodel.training import adamw, require_finite, warm_then_cool

ROUNDS = 10
BATCH_ROWS = 512


def fit_q(logs: Beliefs, policy: Tensor, start: ActionValues, description: str) -> ActionValues:
    """Regress a copy of `start` on Retrace targets for a policy [N + E, A], made anew each round.

    A round carries rewards back only as far as the logs follow the policy, which may be one
    step. So a policy far from practice needs a `start` that is near its values already.
    """
    q = copy.deepcopy(start).requires_grad_(True)
    q.table.requires_grad_(False)  # Too few logged steps fall in each cell.
    episodes = logs.episodes
    # Errors count most at the actions that the policy takes.
    ratio = logs.logged(policy) / logs.propensity.clamp(min=1e-8)
    chance = ((0.25 + ratio.clamp(max=5)) * episodes.acted).double().cumsum(0)
    updates = min(120, 20 + episodes.n_rows // BATCH_ROWS)
    optimizer = adamw(q.parameters(), 1e-3, weight_decay=0.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: warm_then_cool(i / (ROUNDS * updates))
    )
    for done in track(range(ROUNDS), description):
        with torch.no_grad():
            # Long traces first, for their reach; then shorter ones, for less noise.
            target = logs.targets(logs.apply(q), policy, trace=1 - 0.4 * done / (ROUNDS - 1))
        points = torch.rand(updates, BATCH_ROWS, dtype=torch.float64) * chance[-1]
        with torch.enable_grad():
            for rows in torch.searchsorted(chance, points):
                guess = pick(q(take(logs.situation, rows)), episodes.action[rows])
                optimizer.zero_grad()
                ((guess - target[rows]) / logs.scale).square().mean().backward()
                optimizer.step()
                schedule.step()
    require_finite(q.parameters(), "A fitted action value")
    return q.requires_grad_(False)
