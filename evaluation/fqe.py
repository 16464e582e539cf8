"""Fitted Q evaluation on beliefs: policies' action values, learned from logged steps."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from worldmodel.beliefs import Beliefs
from worldmodel.networks import ActionValues, Situation, mlp, take, zeroed
from worldmodel.progress import track
from worldmodel.training import adamw, require_finite, warm_then_cool

BATCH_ROWS = 512
WIDTH = 96
REFINING_ROUNDS = 8


class FreshValues(nn.Module):
    """Q [B, P, A] of P policies, as a value plus advantages, on one body."""

    ROUNDS, MOST_UPDATES, LEARNING_RATE, WEIGHT_DECAY = 30, 60, 3e-3, 0.3

    def __init__(self, logs: Beliefs, n_policies: int) -> None:
        super().__init__()
        self.shape = n_policies, 1 + logs.practice.shape[1]
        self.centre, self.scale = logs.typical_value, logs.scale
        self.body = mlp(logs.situation.belief.shape[1], WIDTH, WIDTH)
        self.output = zeroed(nn.Linear(WIDTH, self.shape[0] * self.shape[1]))

    def forward(self, at: Situation) -> Tensor:
        output = self.output(nn.functional.silu(self.body(at.belief))).unflatten(1, self.shape)
        return self.centre + self.scale * (output[..., :1] + output[..., 1:])


class CriticValues(nn.Module):
    """Q [B, 1, A] that starts from a controller's critic, and so needs few rounds."""

    ROUNDS, MOST_UPDATES, LEARNING_RATE, WEIGHT_DECAY = 10, 120, 1e-3, 0.0

    def __init__(self, critic: ActionValues) -> None:
        super().__init__()
        self.critic = copy.deepcopy(critic).requires_grad_(True)
        self.critic.table.requires_grad_(False)  # Too few logged steps fall in each cell.

    def forward(self, at: Situation) -> Tensor:
        return self.critic(at)[:, None]


Values = FreshValues | CriticValues


class Examples(NamedTuple):
    """M regression targets for Q."""

    row: Tensor
    action: Tensor
    target: Tensor
    """[M, P]"""
    weight: Tensor


def fit_q(
    q: Values, logs: Beliefs, policies: list[Tensor], extra: Examples | None = None
) -> Values:
    """Regress q on Retrace targets for policies [N + E, A], made anew each round.

    A round carries rewards back only as far as the logs follow a policy, which may be one step.
    With `extra` examples, q is taken as fitted already and is only refined.
    """
    episodes, rounds = logs.episodes, q.ROUNDS if extra is None else REFINING_ROUNDS
    # Errors count most at the actions that the policies take.
    ratios = torch.stack([logs.logged(p) for p in policies]) / logs.propensity.clamp(min=1e-8)
    weight = (0.25 + ratios.clamp(max=5).mean(0)) * episodes.acted
    row, action = torch.arange(episodes.n_rows), episodes.action.clamp(min=0)
    if extra is not None:
        row, action = torch.cat([row, extra.row]), torch.cat([action, extra.action])
        weight = torch.cat([weight, extra.weight])
    chance = weight.double().cumsum(0)
    updates = min(q.MOST_UPDATES, 20 + episodes.n_rows // BATCH_ROWS)
    optimizer = adamw(q.parameters(), q.LEARNING_RATE, q.WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: warm_then_cool(i / (rounds * updates))
    )
    for done in track(range(rounds), "values", leave=False):
        with torch.no_grad():
            # Long traces first, for their reach; then shorter ones, for less noise.
            trace, now = 1 - 0.4 * done / (rounds - 1), logs.apply(q).unbind(1)
            targets = [logs.targets(*pair, trace) for pair in zip(now, policies, strict=True)]
            target = torch.cat(
                [torch.stack(targets, 1), *([] if extra is None else [extra.target])]
            )
        points = torch.rand(updates, BATCH_ROWS, dtype=torch.float64) * chance[-1]
        with torch.enable_grad():
            for batch in torch.searchsorted(chance, points):
                index = action[batch, None, None].expand(-1, len(policies), 1)
                guess = q(take(logs.situation, row[batch])).gather(2, index)[..., 0]
                optimizer.zero_grad()
                ((guess - target[batch]) / logs.scale).square().mean().backward()
                optimizer.step()
                schedule.step()
    require_finite(q.parameters(), "A fitted action value")
    return q
