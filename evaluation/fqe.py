"""Fitted Q evaluation on beliefs: a policy's action values, learned from logged steps."""

import torch
from torch import Tensor

from worldmodel.beliefs import Beliefs
from worldmodel.networks import ActionValues, pick, take
from worldmodel.progress import track
from worldmodel.training import adamw, require_finite, warm_then_cool

ROUNDS = 12
BATCH_ROWS = 512


def fit_q(logs: Beliefs, policy: Tensor, description: str) -> ActionValues:
    """Regress Q on Retrace targets for a policy [N + E, A], making new targets each round.

    Long traces in the first rounds carry rewards across whole episodes at once. Later rounds
    shorten them, which trades that reach for less noise.
    """
    episodes, rows = logs.episodes, logs.episodes.acted.nonzero()[:, 0]
    centre = float(logs.returns.mean())
    q = ActionValues(logs.situation.belief.shape[1], 1, policy.shape[1], 96, centre, logs.scale)
    optimizer = adamw(q.parameters(), 3e-3, weight_decay=0.1)
    updates = min(150, 10 + len(rows) // BATCH_ROWS)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: warm_then_cool(i / (ROUNDS * updates))
    )
    for done in track(range(ROUNDS), description):
        with torch.no_grad():
            target = logs.targets(logs.apply(q), policy, trace=1 - 0.7 * done / (ROUNDS - 1))
        with torch.enable_grad():
            for batch in rows[torch.randint(len(rows), (updates, BATCH_ROWS))]:
                guess = pick(q(take(logs.situation, batch)), episodes.action[batch])
                optimizer.zero_grad()
                ((guess - target[batch]) / logs.scale).square().mean().backward()
                optimizer.step()
                schedule.step()
    require_finite(q.parameters(), "A fitted action value")
    return q.requires_grad_(False)
