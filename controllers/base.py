"""What every controller shares: a critic, the rule, and what validation logs decide about them."""

import copy
import math

import torch
from torch import Tensor

from controllers.audit import Audit, Demands
from controllers.imagination import Imagination, exploring
from controllers.lagrangian import Lagrangian
from controllers.transition import Transition
from controllers.validation import gain_by_step, mean_and_error, restraint
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.model import WorldModel
from worldmodel.networks import ActionValues, pick
from worldmodel.rule import Rule
from worldmodel.simulator import Simulator
from worldmodel.training import Metrics, Stage, follow

TARGET_RATE = 0.05
COST_WIDTH, COST_POPULATION = 64, 256
CLEARLY_BETTER = 2.0
"""Standard errors by which an earlier checkpoint must beat the last one to replace it."""


class BaseController(Stage):
    """Trains `rule` and `critic`. A subclass gives `loss`.

    Validation logs then choose the checkpoint, and how far the rule may depart from practice.
    Whatever the subclass, limits are kept by a `Lagrangian` on imagined steps.
    """

    EPOCHS = 12
    rule: Rule
    critic: ActionValues
    demands = Demands()
    """Set before `prepare`."""

    def __init__(self, width: int, caution: float, learning_rate: float) -> None:
        super().__init__(learning_rate, weight_decay=0.01)
        self.width, self.caution = width, caution
        self.checkpoints: list[dict[str, Tensor]] = []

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
        self.critic.table.requires_grad_(model.cells_are_states(train.state))
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        # A gain is worth pursuing once it is near the standard error of the logs' own mean. Large
        # logs also leave the model less to exploit, so their temperature falls faster.
        evidence = max(4 * math.sqrt(len(episodes)), len(episodes) / 10)
        temperature = self.caution * train.robust_scale / evidence
        rare = min(episodes.n_rows**-0.5, 0.25 / n_actions)
        audit = Audit(model, train, validation, self.demands)
        sizes = model.encoder.belief_size, model.sizes.prototypes, n_actions, COST_WIDTH
        costs = [ActionValues(*sizes, scale=scale) for scale in audit.scale.tolist()]
        for cost in costs:
            cost.table.requires_grad_(False)
        self.rule = Rule(self.actor(), model.schema.action_shape, temperature, rare, costs)
        self.updates_per_epoch, self.updates = min(200, 30 + episodes.n_rows // 200), 0
        self.lagrangian = Lagrangian(self.rule, audit, self.imagine)
        self.scouts = Imagination(Simulator(model), train, COST_POPULATION, 10.0, pessimism=0.0)

    @torch.no_grad()
    def imagine(self) -> Transition:
        """Fresh imagined steps, for the critics of the costs."""
        now = self.scouts.situation
        return self.scouts.step(self.scouts.choose(exploring(self.rule(now), now)))

    def latest_imagined(self) -> Transition:
        """The same, or those that `loss` has just made."""
        return self.imagine()

    def steer(self) -> None:
        """Before each update: adjust the prices, often while a limit binds and else seldom."""
        lagrangian, epoch = self.lagrangian, self.updates_per_epoch
        lagrangian.watch(self.rule.price > 0, updates=0)
        often = lagrangian.targets or self.demands.constraints
        if lagrangian.audit.names and self.updates % (epoch // 2 if often else 2 * epoch) == 0:
            lagrangian.adjust(updates=epoch)

    def whole_loss(self) -> tuple[Tensor, Metrics]:
        self.updates += 1
        self.steer()
        self.agree_on(self.rule)
        (loss, metrics), lagrangian = self.loss(), self.lagrangian
        if lagrangian.targets:
            loss = loss + lagrangian.loss(self.latest_imagined(), list(lagrangian.targets))
        return loss, metrics | lagrangian.metrics

    def next_value(self, batch: Transition) -> Tensor:
        """[B] The rule chooses the next action, and the target network values it."""
        return (self.rule(batch.next) * self.target(batch.next)).sum(-1)

    def errors(self, batch: Transition, q: Tensor) -> Tensor:
        """[B] The temporal-difference errors of the critic's q [B, A], in units of its scale."""
        with torch.no_grad():
            target = batch.reward + batch.carry * self.next_value(batch)
        return (pick(q, batch.action) - target) / self.critic.scale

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

    def on_validation_end(self) -> None:
        self.checkpoints.append(copy.deepcopy(self.state_dict()))

    @torch.no_grad()
    def choose_checkpoint(self) -> None:
        """Go back to an earlier checkpoint if it is clearly better on the validation logs.

        Their noise exceeds most differences, so the highest score alone would choose at random.
        Under a price none is tried, since one that spent more would look better.
        """
        if self.lagrangian.targets:
            self.checkpoints.clear()
        logs, last = self.validation, self.read(self.validation)
        best, widest = copy.deepcopy(self.state_dict()), 0.0
        while self.checkpoints:
            self.load_state_dict(weights := self.checkpoints.pop())
            gain, error = mean_and_error(gain_by_step(logs, *last, logs.apply(self.rule)), logs)
            if (margin := float(gain - CLEARLY_BETTER * error)) > widest:
                best, widest = weights, margin
        self.load_state_dict(best)

    def settle(self) -> None:
        """Depart from logged practice only as far as the validation logs bear the critic out."""
        logs, rule = self.validation, self.rule
        rule.trust, rule.left = restraint(logs, *self.read(logs), rule.action_shape)

    def keep_limits(self) -> None:
        """Set the final prices. Logged practice itself needs no guarding."""
        if self.demands.constraints or (self.lagrangian.audit.names and self.rule.trust > 0):
            self.lagrangian.settle(updates=2 * self.updates_per_epoch)
        else:
            self.rule.price.zero_()

    def on_train_end(self) -> None:
        super().on_train_end()
        self.choose_checkpoint()
        self.settle()
        self.keep_limits()
