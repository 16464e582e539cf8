"""A population of imagined episodes that never runs out."""

import math

import torch
from torch import Tensor

from controllers.transition import Transition
from worldmodel.beliefs import Beliefs
from worldmodel.draws import quantile
from worldmodel.networks import Situation
from worldmodel.simulator import Simulator
from worldmodel.tuples import combine, renew, take

IN_STEP = 0.85
"""How often twins that have already parted draw their actions with the same luck."""
EXPLORATION = 0.4
"""The share of imagined actions that are not the controller's own."""


def exploring(policy: Tensor, at: Situation) -> Tensor:
    """[B, A] The policy, mixed with every lawful action that practice takes."""
    return torch.lerp(policy, at.within_rules(at.practice.sqrt()), EXPLORATION)


def twice(values: Tensor) -> Tensor:
    """One value for each pair of twins, as one for each twin."""
    return values.repeat_interleave(2, dim=0)


class Imagination:
    """Each episode branches from a logged history, and is replaced by another when it ends.

    Episodes are also replaced at random, which keeps them near the logs: errors compound
    along a rollout, and values bootstrap across the join.

    Episodes 2i and 2i + 1 are twins. They branch from one history with different actions, and
    then have the same luck, so that what the actions did shows with little noise.
    """

    def __init__(
        self, simulator: Simulator, logs: Beliefs, size: int, mean_length: float, pessimism: float
    ) -> None:
        self.simulator, self.logs, self.mean_length = simulator, logs, mean_length
        self.pessimism, self.discrete = pessimism, simulator.model.cells_are_states(logs.state)
        self.row = twice(torch.randint(logs.episodes.n_rows, (math.ceil(size / 2),)))
        self.parted = torch.zeros(len(self.row) // 2, dtype=torch.bool)
        self.state, self.situation = take(logs.state, self.row), take(logs.situation, self.row)
        self.cell_value = torch.full((simulator.model.sizes.prototypes,), logs.typical_value)

    def note_values(self, cell: Tensor, value: Tensor) -> None:
        """Move each cell's running value towards the values [B] just seen in it."""
        seen = self.cell_value.scatter_reduce(0, cell, value, "mean", include_self=False)
        self.cell_value = self.cell_value.lerp(seen, 0.2)

    def choose(self, probabilities: Tensor) -> Tensor:
        """[B] An action for each episode."""
        first, second, coin = torch.rand(3, len(self.parted))
        second = torch.where(self.parted & (coin < IN_STEP), first, second)
        return quantile(probabilities, torch.stack([first, second], dim=1).flatten())

    def doubt(self, action: Tensor) -> Tensor:
        """[B] How much more the ensemble disagrees about an action than about practice's.

        Charging the disagreement itself would reward ending an episode early, however badly.
        """
        both = torch.stack([action, self.choose(self.situation.practice)])
        own, usual = self.simulator.model.ensemble.disagreement(self.state.belief, both)
        return own - usual

    @torch.no_grad()
    def step(self, action: Tensor) -> Transition:
        logs, episodes, model = self.logs, self.logs.episodes, self.simulator.model
        # Exogenous columns follow the logged episode, and hold still once it runs out.
        row = self.row + ~episodes.is_last[self.row]
        luck = combine(twice, model.dynamics.observation.luck(len(self.parted)))
        step = self.simulator.imagine(
            self.state, action, episodes.obs.index_select(0, row), luck=luck
        )
        goes_on = (1 - step.end) * (step.state.step < (model.schema.horizon or torch.inf))
        carry = logs.discount * goes_on
        lasts = goes_on.view(-1, 2).amin(1) * (1 - 1 / self.mean_length)
        self.parted = torch.rand(len(lasts)) < lasts
        restart = twice(~self.parted)
        after = model.situation(step.state)
        reward = step.reward
        if self.discrete:
            # A control variate: the luck of the draw has mean zero, and is most of the noise.
            reward = reward - carry * (self.cell_value[step.drawn] - step.shares @ self.cell_value)
        if self.pessimism:
            reward = reward - self.pessimism * self.doubt(action)
        self.latest = Transition(self.situation, action, reward, carry, after, restart)

        fresh = torch.randint(episodes.n_rows, lasts.shape)
        self.row = torch.where(restart, twice(fresh), row)
        self.state = renew(step.state, restart, take(logs.state, fresh))
        self.situation = renew(after, restart, take(logs.situation, fresh))
        return self.latest
