"""What the model-based controllers share."""

import torch
from torch import Tensor

from controllers.base import BaseController, Transition
from controllers.imagination import Imagination
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.model import WorldModel
from worldmodel.networks import Situation
from worldmodel.simulator import Simulator

EXPLORATION = 0.4
"""The share of imagined actions that are not the controller's own."""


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
