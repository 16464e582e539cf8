"""A population of imagined episodes that never runs out."""

import torch
from torch import Tensor

from controllers.base import Transition
from worldmodel.beliefs import Beliefs
from worldmodel.networks import put, sample, take
from worldmodel.simulator import Simulator


class Imagination:
    """Each episode branches from a logged history, and is replaced by another when it ends.

    Episodes are also replaced at random, which keeps them near the logs: errors compound
    along a rollout, and values bootstrap across the join.
    """

    def __init__(
        self, simulator: Simulator, logs: Beliefs, size: int, mean_length: float, pessimism: float
    ) -> None:
        self.simulator, self.logs, self.mean_length = simulator, logs, mean_length
        self.pessimism, self.discrete = pessimism, simulator.model.cells_are_states(logs.state)
        self.row = torch.randint(logs.episodes.n_rows, (size,))
        self.state, self.situation = take(logs.state, self.row), take(logs.situation, self.row)
        self.cell_value = torch.full((simulator.model.sizes.prototypes,), logs.typical_value)

    def note_values(self, cell: Tensor, value: Tensor) -> None:
        """Move each cell's running value towards the values [B] just seen in it."""
        seen = self.cell_value.scatter_reduce(0, cell, value, "mean", include_self=False)
        self.cell_value = self.cell_value.lerp(seen, 0.2)

    def doubt(self, action: Tensor) -> Tensor:
        """[B] How much more the ensemble disagrees about an action than about practice's.

        Charging the disagreement itself would reward ending an episode early, however badly.
        """
        both = torch.cat([action, sample(self.situation.practice)])
        ensemble = self.simulator.model.ensemble
        own, usual = ensemble.disagreement(self.state.belief.repeat(2, 1), both).chunk(2)
        return own - usual

    @torch.no_grad()
    def step(self, action: Tensor) -> Transition:
        logs, episodes, model = self.logs, self.logs.episodes, self.simulator.model
        # Exogenous columns follow the logged episode, and hold still once it runs out.
        row = self.row + ~episodes.is_last[self.row]
        step = self.simulator.imagine(self.state, action, episodes.obs[row])
        goes_on = (1 - step.end) * (step.state.step < (model.schema.horizon or torch.inf))
        carry = logs.discount * goes_on
        restart = torch.rand(len(row)) >= goes_on * (1 - 1 / self.mean_length)
        after = model.situation(step.state)
        reward = step.reward
        if self.discrete:
            # A control variate: the luck of the draw has mean zero, and is most of the noise.
            reward = reward - carry * (self.cell_value[step.drawn] - step.shares @ self.cell_value)
        if self.pessimism:
            reward = reward - self.pessimism * self.doubt(action)
        made = Transition(self.situation, action, reward, carry, after, restart)

        replaced = restart.nonzero()[:, 0]
        fresh = torch.randint(episodes.n_rows, replaced.shape)
        self.row = row.index_copy(0, replaced, fresh)
        self.state = put(step.state, replaced, take(logs.state, fresh))
        self.situation = put(after, replaced, take(logs.situation, fresh))
        return made
