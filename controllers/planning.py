"""What the model-based controllers share."""

import torch
from torch import Tensor

from controllers.base import BaseController, Transition
from controllers.imagination import Imagination
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.model import WorldModel
from worldmodel.networks import Situation, mlp
from worldmodel.simulator import Simulator

EXPLORATION = 0.4
"""The share of imagined actions that are not the controller's own."""
NOISE_FLOOR = 0.2
"""No state counts as surer than this share of the mean variance."""


class Controller(BaseController):
    """Trains on imagined steps alone, which branch from logged histories.

    A subclass gives `loss`, which imagines new steps at each call.
    """

    def __init__(
        self,
        width: int,
        population: int,
        rollout_length: float,
        caution: float,
        learning_rate: float,
        pessimism: float = 0.0,
    ) -> None:
        super().__init__(width, caution, learning_rate)
        self.population, self.rollout_length, self.pessimism = population, rollout_length, pessimism

    def prepare(self, model: WorldModel, train: Beliefs, validation: Beliefs) -> None:
        super().prepare(model, train, validation)
        self.imagination = Imagination(
            Simulator(model), train, self.population, self.rollout_length, self.pessimism
        )
        self.noise = mlp(model.encoder.belief_size, 32, 1)

    def critic_loss(
        self, errors: Tensor, at: Situation, weight: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The loss of these errors [B] with importance weights, and how much each one counted.

        Where no control variate calms them, a few risky states would drown out the small, sure
        effects in all the rest. So each is weighted by its state's precision, which is learned
        alongside. That does not depend on the step's own luck, and so biases nothing.
        """
        if self.imagination.discrete:
            return (weight * errors.square()).mean(), errors
        log_size = self.noise(at.belief)[:, 0] - 3
        laplace = log_size + errors.detach().abs() * (-log_size).exp()
        variance = (2 * log_size.detach()).exp()
        precision = 1 / (variance + NOISE_FLOOR * variance.mean())
        errors = errors * (precision / precision.mean()).sqrt()
        return (weight * (errors.square() + 1e-3 * laplace)).mean(), errors

    def exploring(self, policy: Tensor, at: Situation) -> Tensor:
        """[B, A] The policy, mixed with every action that the logs support."""
        others = at.practice.sqrt()
        return torch.lerp(policy, others / others.sum(-1, keepdim=True), EXPLORATION)

    def next_value(self, batch: Transition) -> Tensor:
        value = super().next_value(batch)
        self.imagination.note_values(batch.next.cell, value)
        return value

    def unsettle(self) -> None:
        """Follow the model in full again, as planning needs."""
        self.rule.trust.fill_(1.0)
        self.rule.left.fill_(False)
