"""What the model-based controllers share."""

import copy
import math

import torch
from torch import Tensor

from controllers.imagination import Imagination, Transition
from controllers.validation import gain_by_step, mean_and_error, restraint
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.model import WorldModel
from worldmodel.networks import ActionValues, Situation
from worldmodel.rule import Rule
from worldmodel.simulator import Simulator
from worldmodel.training import Metrics, Stage, follow

EXPLORATION = 0.4
"""The share of imagined actions that are not the controller's own."""
TARGET_RATE = 0.05


class Controller(Stage):
    """Trains `rule` and `critic` on imagined steps alone.

    Logged episodes supply starting histories. Validation logs then set how far the rule may
    depart from logged practice. A subclass gives `loss`, which imagines new steps at each call.
    """

    EPOCHS = 6
    rule: Rule
    critic: ActionValues

    def __init__(
        self,
        width: int,
        population: int,
        rollout_length: float,
        caution: float,
        learning_rate: float,
    ) -> None:
        super().__init__(learning_rate, weight_decay=0.01)
        self.width, self.population = width, population
        self.rollout_length, self.caution = rollout_length, caution

    def actor(self) -> ActionValues:
        """The network that the rule acts on."""
        return self.critic

    def prepare(self, model: WorldModel, train: Beliefs, validation: Beliefs) -> None:
        episodes, n_actions = train.episodes, model.schema.n_actions
        self.validation = validation
        self.critic = ActionValues(
            model.encoder.belief_size,
            model.sizes.prototypes,
            n_actions,
            self.width,
            centre=train.typical_value,
            scale=train.scale,
        )
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        # A gain is worth pursuing once it is near the standard error of the logs' own mean.
        temperature = self.caution * train.scale / 4 / math.sqrt(len(episodes))
        rare = min(episodes.n_rows**-0.5, 0.25 / n_actions)
        self.rule = Rule(self.actor(), model.schema.action_shape, temperature, rare)
        self.imagination = Imagination(
            Simulator(model), train, self.population, self.rollout_length
        )
        self.updates_per_epoch = min(200, 30 + episodes.n_rows // 200)

    def exploring(self, policy: Tensor, at: Situation) -> Tensor:
        """[B, A] The policy, mixed with every action that the logs support."""
        others = at.practice.sqrt()
        return torch.lerp(policy, others / others.sum(-1, keepdim=True), EXPLORATION)

    def next_value(self, batch: Transition) -> Tensor:
        """[B] The rule chooses the next action, and the target network values it."""
        value = (self.rule(batch.next) * self.target(batch.next)).sum(-1)
        self.imagination.note_values(batch.next.cell, value)
        return value

    def track_critic(self) -> None:
        follow(self.target, self.critic, TARGET_RATE)

    @torch.no_grad()
    def read(self, logs: Beliefs) -> tuple[Tensor, Tensor]:
        """The critic's Q and the rule's probabilities, [N + E, A] each."""
        return logs.apply(self.critic), logs.apply(self.rule)

    def validate(self) -> Metrics:
        logs = self.validation
        q, policy = self.read(logs)
        gain, _ = mean_and_error(-gain_by_step(logs, q, policy, logs.practice), logs)
        return {
            "model_value": (policy * q).sum(-1)[logs.episodes.first_rows].mean(),
            "gain": gain,
            "trust": restraint(logs, q, policy, self.rule.action_shape)[0],
            "departure": (policy - logs.practice).abs().sum(-1).mean() / 2,
        }

    def settle(self) -> None:
        """Depart from logged practice only as far as the validation logs bear the model out."""
        logs, rule = self.validation, self.rule
        rule.trust, rule.left = restraint(logs, *self.read(logs), rule.action_shape)

    def unsettle(self) -> None:
        """Follow the model in full again, as planning needs."""
        self.rule.trust.fill_(1.0)
        self.rule.left.fill_(False)

    def on_train_end(self) -> None:
        super().on_train_end()
        self.settle()
