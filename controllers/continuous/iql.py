"""Implicit Q-learning for continuous and mixed actions (Kostrikov et al., 2022)."""

import copy
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from controllers.continuous.base import ContinuousController, Task
from worldmodel.continuous.actor import Base, Pid
from worldmodel.networks import mlp
from worldmodel.training import Metrics, follow
from worldmodel.tuples import take

UPDATES, TARGET_RATE, MOST_WEIGHT, CHARGE_EVERY = 150, 0.05, 50.0, 10


class IQL(ContinuousController):
    """The actor imitates the logged actions that turned out well. Only limits use the simulator.

    Args:
        base: What the network corrects: the copy of logged `practice`, or `none`.
        pid: For a continuous action, a PID to correct in place of `base`.
        width: Size of the two hidden layers.
        batch_size: Logged steps in an update.
        expectile: From 0.5, the value of logged practice, towards 1, that of its best action.
        sharpness: A step weighs e times more for each deviation of the advantages, over this.
        learning_rate: Peak learning rate of AdamW.
    """

    def __init__(
        self,
        base: Base = "practice",
        pid: dict[str, Pid] | None = None,
        width: PositiveInt = 64,
        batch_size: PositiveInt = 512,
        expectile: Annotated[float, Field(gt=0, lt=1)] = 0.8,
        sharpness: PositiveFloat = 2.0,
        learning_rate: PositiveFloat = 2e-3,
    ) -> None:
        super().__init__(width, base, pid, 16, 48, learning_rate)
        self.batch_size, self.expectile, self.sharpness = batch_size, expectile, sharpness

    def prepare(self, task: Task) -> None:
        super().prepare(task)
        (model, _, train, *_), width = task, self.law.width
        steps = model.sizes.reach.longest
        self.features = model.memory.features(train.history)
        self.stops = train.ends | (train.history.step + 1 >= steps) & (not model.schema.series)
        known = train.acted & train.reward.isfinite().all(1) & ((train.left > 0) | self.stops)
        self.rows = known.nonzero()[:, 0]
        # A series has no end, so its window stands in for one.
        self.discount = min(task.discount, 1 - 1 / steps) if model.schema.series else task.discount
        self.span = sum(self.discount**t for t in range(steps)) ** 0.5
        self.centre = float(train.reward[known].sum(1).mean()) * model.schema.series
        self.critic = mlp(self.actor.size + model.memory.n_controls, width, 1, layers=2)
        self.state_value = mlp(self.actor.size, width, 1, layers=2)
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.updates_per_epoch = (
            min(UPDATES, 10 + len(self.rows) // 50) if self.actor.free.any() else 1
        )

    def loss(self) -> tuple[Tensor, Metrics]:
        train, actor = self.task.train, self.actor
        rows = self.rows[torch.randint(len(self.rows), (self.share_of(self.batch_size),))]
        later = rows + (train.left[rows] > 0)
        history, control = take(train.history, rows), train.control[rows]
        now = actor.inputs(history, self.features[rows])
        pair, value = torch.cat([now, control], -1), self.state_value(now)[:, 0]
        with torch.no_grad():
            follow(self.target, self.critic, TARGET_RATE)
            after = self.state_value(actor.inputs(take(train.history, later), self.features[later]))
            reward = (train.reward[rows].sum(1) - self.centre) / (self.scale * self.span)
            wanted = reward + self.discount * ~self.stops[rows] * after[:, 0]
        bellman = (self.critic(pair)[:, 0] - wanted).square().mean()
        gap = self.target(pair)[:, 0] - value
        expectile = (torch.where(gap > 0, self.expectile, 1 - self.expectile) * gap.square()).mean()

        advantage = (gap - gap.mean()).detach() / (gap.detach().std() + 1e-9)
        weight = (self.sharpness * advantage).exp().clamp(max=MOST_WEIGHT)
        proposed, n = actor(history, train.follows[rows]).wanted, actor.n_levers
        miss = (proposed - control)[:, :n].square().sum(-1) / 2 - actor.log_chance(
            proposed, control
        )
        loss = bellman + expectile + (imitation := weight @ miss / weight.sum())
        if self.global_step % CHARGE_EVERY == 0 and self.limits.price.any():
            loss = loss + CHARGE_EVERY * self.imagine(rewarded=False)[1]
        return loss, {"bellman": bellman.detach(), "imitation": imitation.detach()}
