"""The learned model's own opinion of a policy. It is shown, and never decides the verdict."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from worldmodel.beliefs import Beliefs
from worldmodel.draws import sample
from worldmodel.dynamics.encoder import State
from worldmodel.dynamics.model import WorldModel
from worldmodel.networks import Situation
from worldmodel.products import products
from worldmodel.simulator import Imagined, Simulator
from worldmodel.tuples import take

LONGEST = 2000
MANY = 4096
"""Rollouts enough to repay preparing for a new shape of product."""
Choose = Callable[[Situation, Tensor], Tensor]
"""From the running rollouts' situations and indices to their probabilities [B, A]."""


class Visit(NamedTuple):
    """One step of the B rollouts that are still running."""

    alive: Tensor
    """[B] Their indices."""
    state: State
    at: Situation
    chances: Tensor
    action: Tensor
    step: Imagined


def spread_starts(logs: Beliefs, n: int) -> Tensor:
    """[n] First rows, from as many different episodes as there are."""
    episodes = logs.episodes
    return episodes.first_rows[torch.randperm(max(n, len(episodes)))[:n] % len(episodes)]


def whole_episode(model: WorldModel) -> int:
    """The steps after which an imagined episode is given up, if it has not ended."""
    longest = int(model.encoder.longest)
    return model.schema.horizon or (2 * longest if model.dynamics.reward.can_end else longest)


@torch.no_grad()
def visits(
    model: WorldModel,
    choose: Choose,
    logs: Beliefs,
    point: Tensor,
    most_steps: int,
    discount: float = 1.0,
    generator: torch.Generator | None = None,
) -> Iterator[Visit]:
    """Episodes in the model from these points of the logs [n], up to their step `most_steps`.

    Each also stops with chance 1 - discount, which has the mean of discounting and ends sooner.
    """
    episodes, simulator = logs.episodes, Simulator(model)
    at: Situation | None = take(logs.situation, point)
    state = take(logs.state, point)
    row = torch.cat([torch.arange(episodes.n_rows), episodes.last_rows])[point]
    alive = torch.arange(len(point))
    while True:
        row = row + ~episodes.is_last[row]
        with products(repeated=len(alive) >= MANY):
            at = model.situation(state) if at is None else at
            action = sample(chances := choose(at, alive), generator)
            step = simulator.imagine(state, action, episodes.obs[row], generator)
        yield Visit(alive, state, at, chances, action, step)
        lasts = torch.rand(len(alive), generator=generator) < discount * (1 - step.end)
        if not len(going := (lasts & (step.state.step < most_steps)).nonzero()[:, 0]):
            return
        state, at, alive, row = take(step.state, going), None, alive[going], row[going]


def imagined_returns(model: WorldModel, choose: Choose, logs: Beliefs, row: Tensor) -> Tensor:
    """[n] Returns in the model from the logged first rows [n]."""
    total = torch.zeros(len(row))
    for visit in visits(model, choose, logs, row, model.schema.horizon or LONGEST, logs.discount):
        total[visit.alive] += visit.step.reward
    return total
