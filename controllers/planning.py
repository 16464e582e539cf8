"""What the model-based controllers share."""

import torch
from torch import Tensor

from controllers.base import BaseController
from controllers.imagination import Imagination, exploring
from controllers.transition import Transition
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.model import WorldModel
from worldmodel.networks import Situation, mlp
from worldmodel.simulator import Simulator

MOST_CONTRAST = 100.0
NOISE_FLOOR = 0.03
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
        size = self.share_of(self.population)
        self.imagination = Imagination(
            Simulator(model), train, size, self.rollout_length, self.pessimism
        )
        self.noise = mlp(model.encoder.belief_size, 32, 1)
        self.variances = torch.ones(2)

    def critic_loss(
        self, errors: Tensor, at: Situation, weight: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The loss of twins' errors [2P], and the size [P] at which each pair counted.

        This is generalised least squares: where twins share most of their error, the part that
        differs between them counts for more. `weight` [P] holds importance weights.

        Where no control variate calms them, a few risky states would drown out the small, sure
        effects in all the rest. So each difference is weighted by its state's precision, which is
        learned alongside. That does not depend on the step's own luck, and so biases nothing.
        The shared part is not: a state where the critic is wrong would look noisy too, and the
        values that are bootstrapped from it would diverge.
        """
        first, second = errors.view(-1, 2).T
        common, apart = (first + second).square() / 4, (first - second).square() / 4
        fit: Tensor | float = 0.0
        if not self.imagination.discrete:
            log_size = self.noise(at.belief).view(-1, 2).mean(1) - 3
            fit = 1e-3 * (log_size + apart.detach().sqrt() * (-log_size).exp())
            variance = (2 * log_size.detach()).exp()
            precision = 1 / (variance + NOISE_FLOOR * variance.mean())
            apart = apart * precision / precision.mean()
        shared, own = self.variances + 1e-12
        squares = common + (shared / own).clamp(1, MOST_CONTRAST) * apart
        parts = weight * torch.stack([common, apart]).detach()
        self.variances = self.variances.lerp(parts.mean(1), 0.05)
        return (weight * (squares + fit)).mean(), squares.detach().sqrt()

    def exploring(self, policy: Tensor, at: Situation) -> Tensor:
        """[B, A] The policy, mixed with other actions."""
        return exploring(policy, at)

    def latest_imagined(self) -> Transition:
        return self.imagination.latest

    def next_value(self, batch: Transition) -> Tensor:
        value = super().next_value(batch)
        self.imagination.note_values(batch.next.cell, value)
        return value

    def unsettle(self) -> None:
        """Follow the model in full again, as planning needs."""
        self.rule.trust.fill_(1.0)
        self.rule.left.fill_(False)
