"""The learned model's own opinion of a policy. It is shown, and never decides the verdict."""

from collections.abc import Callable

import torch
from torch import Tensor

from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.encoder import State
from worldmodel.dynamics.model import WorldModel
from worldmodel.networks import take
from worldmodel.simulator import Simulator

LONGEST = 2000


def spread_starts(logs: Beliefs, n: int) -> Tensor:
    """[n] First rows, from as many different episodes as there are."""
    episodes = logs.episodes
    return episodes.first_rows[torch.randperm(max(n, len(episodes)))[:n] % len(episodes)]


@torch.no_grad()
def imagined_returns(
    model: WorldModel, choose: Callable[[State, Tensor], Tensor], logs: Beliefs, row: Tensor
) -> Tensor:
    """[n] Returns in the model from the logged first rows [n].

    `choose` gives the actions of the rollouts still running, from their states and indices.
    """
    episodes, simulator = logs.episodes, Simulator(model)
    state, alive, total = take(logs.state, row), torch.arange(len(row)), torch.zeros(len(row))
    for _ in range(model.schema.horizon or LONGEST):
        row = row + ~episodes.is_last[row]
        step = simulator.imagine(state, choose(state, alive), episodes.obs[row])
        total[alive] += step.reward
        # Stopping with chance 1 - discount has the mean of discounting, and ends sooner.
        going = (torch.rand(len(alive)) < logs.discount * (1 - step.end)).nonzero()[:, 0]
        if not len(going):
            break
        state, alive, row = take(step.state, going), alive[going], row[going]
    return total
