"""Model-free controllers. They learn from logged steps, on the world model's beliefs."""

from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from controllers.base import BaseController
from controllers.transition import Transition
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.model import WorldModel
from worldmodel.networks import NEVER, Situation, mlp, pick
from worldmodel.training import Metrics
from worldmodel.tuples import take


class LoggedController(BaseController):
    """Fits the critic to the temporal-difference errors of logged steps, plus a `penalty`.

    Args:
        width: Size of the two hidden layers.
        batch_size: Logged steps in an update.
        caution: Multiplies the gain that is needed to depart from logged practice.
        learning_rate: Peak learning rate of AdamW.
    """

    def __init__(
        self,
        width: PositiveInt = 128,
        batch_size: PositiveInt = 1024,
        caution: PositiveFloat = 1.0,
        learning_rate: PositiveFloat = 2e-3,
    ) -> None:
        super().__init__(width, caution, learning_rate)
        self.batch_size = batch_size

    def prepare(self, model: WorldModel, train: Beliefs, validation: Beliefs) -> None:
        super().prepare(model, train, validation)
        self.critic.table.requires_grad_(False)  # Too few logged steps fall in each cell.
        self.logs, self.rows = train, self.shard(train.episodes.acted.nonzero()[:, 0])

    def penalty(self, batch: Transition, q: Tensor) -> Tensor:
        raise NotImplementedError

    def loss(self) -> tuple[Tensor, Metrics]:
        self.track_critic()
        logs, rows = (
            self.logs,
            self.rows[torch.randint(len(self.rows), (self.share_of(self.batch_size),))],
        )
        batch = Transition(
            take(logs.situation, rows),
            logs.episodes.action[rows],
            logs.reward[rows],
            logs.discount * logs.goes_on[rows],
            take(logs.situation, logs.following[rows]),
            torch.ones(len(rows), dtype=torch.bool),
        )
        q = self.critic(batch.now)
        bellman, penalty = self.errors(batch, q).square().mean(), self.penalty(batch, q)
        return bellman + penalty, {"bellman": bellman.detach(), "penalty": penalty.detach()}


class BehaviourCloning(LoggedController):
    """The world model's copy of logged practice. Only its values are trained here."""

    def prepare(self, model: WorldModel, train: Beliefs, validation: Beliefs) -> None:
        super().prepare(model, train, validation)
        self.settle()

    def penalty(self, batch: Transition, q: Tensor) -> Tensor:
        return torch.zeros(())

    def settle(self) -> None:
        self.rule.trust.zero_()


class CQL(LoggedController):
    """Conservative Q-learning (Kumar et al., 2020), with Q in units of the return's deviation.

    Args:
        conservatism: Weight of the term that lowers the values of actions that were not logged.
    """

    def __init__(self, conservatism: NonNegativeFloat = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.conservatism = conservatism

    def penalty(self, batch: Transition, q: Tensor) -> Tensor:
        scores = (q / self.critic.scale).masked_fill(batch.now.practice == 0, NEVER)
        return self.conservatism * (scores.logsumexp(-1) - pick(scores, batch.action)).mean()


class IQL(LoggedController):
    """Implicit Q-learning (Kostrikov et al., 2022): no backup asks about an unlogged action.

    The rule is the closed form of its advantage-weighted regression, so no actor is trained.

    Args:
        expectile: From 0.5, the value of logged practice, towards 1, that of its best action.
    """

    def __init__(self, expectile: Annotated[float, Field(gt=0, lt=1)] = 0.9, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.expectile = expectile

    def prepare(self, model: WorldModel, train: Beliefs, validation: Beliefs) -> None:
        super().prepare(model, train, validation)
        self.state_value = mlp(model.encoder.belief_size, self.width, 1, layers=2)

    def value(self, at: Situation) -> Tensor:
        return self.critic.centre + self.critic.scale * self.state_value(at.belief)[:, 0]

    def next_value(self, batch: Transition) -> Tensor:
        return self.value(batch.next)

    def penalty(self, batch: Transition, q: Tensor) -> Tensor:
        gap = (
            pick(self.target(batch.now), batch.action) - self.value(batch.now)
        ) / self.critic.scale
        return (torch.where(gap > 0, self.expectile, 1 - self.expectile) * gap.square()).mean()
