"""The `finetune` stage for continuous control: spend the model on what changes the value."""

from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from controllers.continuous.backprop import Backprop
from worldmodel.continuous.effects import Effect
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.refining import same_effects
from worldmodel.continuous.rollout import Place, roll
from worldmodel.progress import track
from worldmodel.training import Metrics, Stage, minimise
from worldmodel.tuples import take

MOST_ROWS, CHUNK_ROWS, AHEAD, MODEL_UPDATES = 4096, 512, 24, 10
FLOOR = 0.05


class Stakes:
    """Logged steps, each with what an error in predicting it would do to the policy's value."""

    def __init__(self, controller: Backprop, logs: Recording) -> None:
        model, discount = controller.task.model, controller.task.discount
        rows = logs.settled(model.warm_up).nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows))[:MOST_ROWS]]
        self.inputs, self.targets = model.examples(logs, rows)
        self.group, self.dynamics = logs.group[rows], model.dynamics

        def slopes(rows: Tensor) -> Tensor:
            """[B, n] The gradient of the value that follows, in the next observed numbers."""
            place = Place.at(logs, rows + (logs.left[rows] > 0), members := model.sizes.members)
            nudge = torch.zeros(len(rows), model.memory.widths[0], requires_grad=True)
            seen = (
                place.history.seen
                + nudge.repeat(members, 1)[..., None] * model.memory.outputs.write
            )
            place = place._replace(history=place.history._replace(seen=seen))
            steps = min(AHEAD, model.sizes.reach.longest)
            course = roll(model, logs, place, lambda h, f, _: controller.actor(h, f).control, steps)
            (slope,) = torch.autograd.grad(course.value(discount).sum() / members, nudge)
            return slope[:, model.numbers]

        with torch.enable_grad():
            slope = torch.cat([slopes(part) for part in rows.split(CHUNK_ROWS)])
        # A predicted reward counts in full. A few chaotic rollouts must not outweigh the rest.
        paid = torch.ones(len(rows), model.dynamics.numbers - slope.shape[1])
        size = slope.norm(dim=1, keepdim=True) + 1e-12
        self.slope = torch.cat([slope * (size.quantile(0.95) / size).clamp(max=1), paid], 1)
        with torch.no_grad():
            own = controller.actor(take(logs.history, rows), logs.follows[rows]).control
        self.weight = FLOOR + (-2 * (own - logs.control[rows]).square().sum(-1)).exp()

    def errors(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """[B] Each step's squared error in value, counted more the more it is like the policy's."""
        n = self.dynamics.numbers
        targets = self.targets[rows, :n]
        error = (
            self.dynamics(self.inputs[rows]).mean[..., :n] - targets.nan_to_num()
        ) * targets.isfinite()
        return self.weight[rows] * (error * self.slope[rows]).sum(-1).square().mean(0)


class FineTune(Stage):
    """Value-gradient weighted learning (Voelcker et al., 2022), then more of the controller.

    Args:
        decision_weight: Weight of the error in value.
        likelihood_weight: Weight of the likelihood, which keeps the model a simulator.
        learning_rate: Peak learning rate of the controller. The model's is a third of it.
        batch_rows: Logged steps in an update.
    """

    EPOCHS = 8

    def __init__(
        self,
        decision_weight: NonNegativeFloat = 0.3,
        likelihood_weight: NonNegativeFloat = 1.0,
        learning_rate: PositiveFloat = 1e-3,
        batch_rows: PositiveInt = 256,
    ) -> None:
        super().__init__(learning_rate, weight_decay=0.0)
        self.decision_weight, self.likelihood_weight = decision_weight, likelihood_weight
        self.batch_rows = batch_rows

    @torch.no_grad()
    def prepare(self, controller: Backprop, effects: dict[str, Effect]) -> None:
        """The trained controller and its model are changed in place."""
        task, self.effects = controller.task, effects
        self.controller, self.updates_per_epoch = controller, controller.updates_per_epoch
        self.stakes, self.held_out = (Stakes(controller, logs) for logs in task[2:4])
        self.unit, self.before = self.stakes.errors().mean() + 1e-20, self.held_out.errors()
        self.first = controller.limits.read(task.discount)

    def on_train_start(self) -> None:
        """The model goes first, so that the final controller is planned in the final model."""
        model, _, train, *_ = self.controller.task
        usable, dynamics = train.settled(model.warm_up).nonzero()[:, 0], model.dynamics

        def loss(_: object) -> Tensor:
            rows = usable[torch.randint(len(usable), (self.batch_rows,))]
            likelihood = dynamics.losses(*model.examples(train, rows)).sum(-1).mean()
            error = self.stakes.errors(torch.randint(len(self.stakes.group), rows.shape)).mean()
            return self.likelihood_weight * likelihood + self.decision_weight * error / self.unit

        most = MODEL_UPDATES * int(self.trainer.estimated_stepping_batches)
        updates = track(range(min(most, 10 + len(usable) // 40)), "model", leave=False)
        minimise(loss, updates, dynamics.train().requires_grad_(True), self.learning_rate / 3, 0, 1)
        dynamics.eval().requires_grad_(False)
        self.controller.validate()

    def loss(self) -> tuple[Tensor, Metrics]:
        return self.controller.loss()

    def validate(self) -> Metrics:
        error = self.held_out.errors().mean() / (self.before.mean() + 1e-20)
        return self.controller.validate() | {"value_error": error}

    @torch.no_grad()
    def on_train_end(self) -> None:
        """Kept only if validation logs show the model's error in value to have fallen."""
        super().on_train_end()
        controller, task = self.controller, self.controller.task
        self.validate_last()
        controller.keep_best()
        n, total = len(task.demands.constraints), self.before.sum() + 1e-20
        broke = (controller.reading.excess > self.first.excess.clamp(min=0))[:n].any()
        group = self.held_out.group.unique(return_inverse=True)[1]
        gains = group.bincount(self.before - self.held_out.errors()) / total
        change, error = float(gains.sum()), float((gains - gains.mean()).norm())
        is_same = same_effects(task.model, task.train, self.effects)
        self.outcome: dict[str, Any] = {
            "kept": not broke and is_same and change > error,
            "keeps_limits": not broke,
            "change": change,
            "standard_error": error,
        }
