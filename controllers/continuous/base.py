"""What the continuous controllers share: the actor, imagined rollouts, and the limits."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from controllers.audit import Demands
from controllers.continuous.limits import Limits, Reading
from worldmodel.continuous.actor import Actor, Base, Law, Pid
from worldmodel.continuous.costs import Costs
from worldmodel.continuous.memory import History
from worldmodel.continuous.model import ContinuousModel
from worldmodel.continuous.pilot import Pilot
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.rollout import Course, Place, roll
from worldmodel.guardian import Guard
from worldmodel.training import Metrics, Stage
from worldmodel.tuples import combine, renew

RESTART, ANYWHERE, TAIL = 0.3, 0.2, 1 / 3
"""The chance that a rollout which could go on starts again; that an episode's starts midway; and
the share of a cut rollout whose actions are not trained, since their results would be missed."""
WINDUP, DEAD_TIMES, LONGEST = 1e-3, 4, 200


class Task(NamedTuple):
    model: ContinuousModel
    guard: Guard
    train: Recording
    validation: Recording
    discount: float
    demands: Demands
    costs: Costs
    held: list[str]
    max_change: dict[str, float]
    dead_time: float
    """The steps that the slowest action takes to show in anything."""


class Checkpoint(NamedTuple):
    weights: dict[str, Tensor]
    reading: Reading
    price: Tensor


class ContinuousController(Stage):
    """Trains `actor`. A subclass gives `loss`, which includes that of `imagine`."""

    EPOCHS = 30

    def __init__(
        self,
        width: int,
        base: Base,
        pid: dict[str, Pid] | None,
        rollouts: int,
        rollout_length: int,
        learning_rate: float,
    ) -> None:
        super().__init__(learning_rate, weight_decay=0.0)
        self.law = Law(width=width, base=base, pid=pid or {})
        self.rollouts, self.rollout_length = rollouts, rollout_length
        self.checkpoints: list[Checkpoint] = []

    def prepare(self, task: Task) -> None:
        model, train = task.model, task.train
        law = self.law.model_copy(update={"held": task.held, "max_change": task.max_change})
        self.task, self.actor = task, Actor(model, law)
        self.actor.scaling.adapt(model.memory.features(train.history))
        self.limits = Limits(
            Pilot(model, self.actor, task.guard), train, task.validation, task.demands, task.costs
        )
        self.steps = min(self.rollout_length, model.sizes.reach.longest)
        # An action is trained only if its result arrives within the rollout.
        most = LONGEST if model.schema.series else min(LONGEST, model.sizes.reach.longest)
        self.steps = max(self.steps, min(most, round(DEAD_TIMES * task.dead_time)))
        self.is_cut = model.schema.series or self.steps < model.sizes.reach.longest
        # Short episodes are cheap, and need more of them for the same precision.
        self.size = self.share_of(self.rollouts * max(1, 16 // self.steps))
        self.starts = model.starts_in(train)
        self.place = Place.at(train, self._origins(self.size), model.sizes.members)
        self.scale = float(train.reward.nan_to_num().sum(1).std(correction=0)) or 1.0
        self.updates_per_epoch = 20 if self.actor.free.any() else 1

    def resume(self, actor: Actor, findings: dict[str, Any]) -> None:
        """Go on from a trained actor, at the prices that it ended with."""
        self.actor.load_state_dict(actor.state_dict())
        self.limits.price = torch.tensor([findings[name]["price"] for name in self.limits.names])

    def _origins(self, n: int) -> Tensor:
        first = self.starts[torch.randint(len(self.starts), (n,))]
        anywhere = (torch.rand(n) < ANYWHERE) & (not self.task.model.schema.series)
        return torch.where(anywhere, torch.randint(self.task.train.n_rows, (n,)), first)

    def imagine(self, rewarded: bool = True) -> tuple[Course, Tensor]:
        """The next steps of the rollouts, and a loss for all but the reward's own gradient.

        That is the priced costs, pressing on the levers' limits, and the choices: they have no
        gradient through the model, so they get the likelihood ratio's, of the costs and, if
        `rewarded`, the reward.
        """
        (model, _, train, *_), actor, pilot = self.task, self.actor, self.limits.pilot
        frozen, proposals = copy.deepcopy(actor.network).requires_grad_(False), []

        def choose(history: History, follows: Tensor, step: int) -> Tensor:
            in_tail = self.is_cut and step >= max(1, (1 - TAIL) * self.steps)
            proposals.append(actor(history, follows, frozen if in_tail else None, explore=True))
            control = proposals[-1].control
            if pilot.has_rules:
                return pilot.lawful(control, history, follows, pilot.imagined(history, follows))
            return control

        course = roll(model, train, self.place, choose, self.steps, self.limits.costs)
        end, members = combine(Tensor.detach, course.end), model.sizes.members
        stopped = (end.alive < 0.05) | (train.left[end.row] == 0) & model.schema.series
        again = stopped.view(members, -1).any(0) | (torch.rand(self.size) < RESTART)
        self.place = renew(
            end, again.repeat(members), Place.at(train, self._origins(self.size), members)
        )
        control, wanted = (torch.stack(part, 1) for part in zip(*proposals, strict=True))
        pressed = (wanted - control.detach())[..., : actor.n_levers].square().sum(-1).mean()
        loss = self.limits.charge(course) + WINDUP * pressed
        if model.schema.actions:
            advantage = self._advantages(course, rewarded)
            loss = loss - (advantage * actor.log_chance(wanted, control)).mean()
        return course, loss

    @torch.no_grad()
    def _advantages(self, course: Course, rewarded: bool) -> Tensor:
        """[M * B, T] What followed each step, less its mean in the other members' rollouts."""
        limits, members, n = self.limits, self.task.model.sizes.members, course.cost.shape[-1]
        weight = rewarded * self.task.discount ** torch.arange(self.steps) / self.scale
        net = (
            weight * course.reward - course.cost @ (limits.price / limits.unit)[:n]
        ) * course.reached
        to_come = (
            net.flip(1).cumsum(1).flip(1).unflatten(0, (members if members > 1 else len(net), -1))
        )
        copies = len(to_come)
        return ((to_come - to_come.mean(0)) * copies / max(1, copies - 1)).flatten(0, 1)

    def validate(self) -> Metrics:
        limits = self.limits
        reading = limits.read(self.task.discount)
        self.checkpoints.append(
            Checkpoint(copy.deepcopy(self.actor.state_dict()), reading, limits.price)
        )
        limits.adjust(reading)
        metrics = {"model_value": reading.value}
        for name, cost, price in zip(limits.names, reading.cost, limits.price, strict=True):
            metrics |= {f"cost/{name}": cost, f"price/{name}": price}
        return metrics

    def on_train_start(self) -> None:
        self.validate()

    def on_train_end(self) -> None:
        super().on_train_end()
        self.validate_last()
        self.keep_best()

    def keep_best(self) -> None:
        """Keep the checkpoint that is best in the model, of those nearest to the constraints."""
        n = len(self.task.demands.constraints)

        def rank(checkpoint: Checkpoint) -> tuple[float, float]:
            value, _, _, excess = checkpoint.reading
            return float(excess[:n].clamp(min=0).sum()), -float(value)

        weights, self.reading, self.limits.price = min(self.checkpoints, key=rank)
        self.actor.load_state_dict(weights)
        self.limits.record(self.reading)
