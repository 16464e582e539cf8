"""Fitted Q evaluation on beliefs: policies' action values, learned from logged steps."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from worldmodel.beliefs import Beliefs
from worldmodel.draws import weighted
from worldmodel.networks import ActionValues, Situation, mlp, zeroed
from worldmodel.progress import track
from worldmodel.training import minimise, require_finite
from worldmodel.tuples import join, take

BATCH_ROWS = 512
WIDTH = 96
REFINING_ROUNDS = 8
FEWEST_EPISODES = 200
"""In each part of large logs."""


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


@torch.no_grad()
def _examples(
    q: Values, logs: Beliefs, policies: list[Tensor], index: Tensor, trace: float
) -> Examples:
    """Retrace targets for the steps of these episodes."""
    part, points = logs.part(index)
    episodes, chances = part.episodes, [policy.index_select(0, points) for policy in policies]
    pairs = zip(part.apply(q).unbind(1), chances, strict=True)
    target = torch.stack([part.targets(*pair, trace) for pair in pairs], 1)
    # Errors count most at the actions that the policies take.
    ratios = torch.stack([part.logged(p) for p in chances]) / part.propensity.clamp(min=1e-8)
    weight = (0.25 + ratios.clamp(max=5).mean(0)) * episodes.acted
    share = episodes.n_rows / logs.episodes.n_rows
    return Examples(episodes.source, episodes.action.clamp(min=0), target, weight / share)


def fit_q(
    q: Values, logs: Beliefs, policies: list[Tensor], extra: Examples | None = None
) -> Values:
    """Regress q on Retrace targets for policies [N + E, A], made anew each round.

    A round carries rewards back only as far as the logs follow a policy, which may be one step.
    Large logs take turns, in parts of about as many steps as a round draws.
    With `extra` examples, q is taken as fitted already and is only refined.
    """
    episodes, rounds = logs.episodes, q.ROUNDS if extra is None else REFINING_ROUNDS
    updates = min(q.MOST_UPDATES, 20 + episodes.n_rows // BATCH_ROWS)
    n_parts = min(episodes.n_rows // (updates * BATCH_ROWS), len(episodes) // FEWEST_EPISODES)
    parts = torch.randperm(len(episodes)).chunk(max(1, n_parts))

    def batches() -> Iterator[Examples]:
        for done in track(range(rounds), "values", leave=False):
            # Long traces first, for their reach; then shorter ones, for less noise.
            trace = 1 - 0.4 * done / (rounds - 1)
            examples = _examples(q, logs, policies, parts[done % len(parts)], trace)
            examples = examples if extra is None else join(examples, extra)
            drawn = weighted(examples.weight.double().cumsum(0), updates, BATCH_ROWS)
            yield from (take(examples, batch) for batch in drawn)

    def loss(batch: Examples) -> Tensor:
        index = batch.action[:, None, None].expand(-1, len(policies), 1)
        guess = q(take(logs.situation, batch.row)).gather(2, index)[..., 0]
        return ((guess - batch.target) / logs.scale).square().mean()

    drawn = batches()
    minimise(
        lambda _: loss(next(drawn)), range(rounds * updates), q, q.LEARNING_RATE, q.WEIGHT_DECAY
    )
    require_finite(q.parameters(), "A fitted action value")
    return q
