"""The `fit-model` stage for continuous control."""

import copy
import math

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from worldmodel.continuous.effects import find_effects
from worldmodel.continuous.memory import Memory
from worldmodel.continuous.model import STARTS, ContinuousModel, Sizes
from worldmodel.continuous.payoffs import exact
from worldmodel.continuous.reach import choose_reach
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.refining import refine
from worldmodel.continuous.regressor import Regressor
from worldmodel.draws import resampled, weighted
from worldmodel.logs.reading import Logs
from worldmodel.training import Metrics, Stage, require_finite
from worldmodel.tuples import take

VALIDATION_ROWS, FEWEST_TO_SHOW = 8192, 60


class Lesson:
    """One regressor with its examples. It keeps the weights that validate best."""

    def __init__(
        self,
        regressor: Regressor,
        train: tuple[Tensor, Tensor],
        validation: tuple[Tensor, Tensor],
        group: Tensor,
    ) -> None:
        self.regressor, (self.inputs, self.targets) = regressor, train
        some = torch.randperm(len(validation[0]))[:VALIDATION_ROWS]
        self.validation = validation[0][some], validation[1][some]
        self.chance = resampled(group, regressor.members).cumsum(1)
        self.best_loss, self.best_weights = math.inf, regressor.state_dict()
        self.linear: Tensor | None = None

    def loss(self, batch_rows: int) -> Tensor:
        rows = weighted(self.chance, len(self.chance), batch_rows)
        return self.regressor.train().losses(self.inputs[rows], self.targets[rows]).sum(-1).mean()

    @torch.no_grad()
    def validate(self) -> Tensor:
        # One freak row, such as an operator's move, must not choose the epoch.
        losses = self.regressor.eval().losses(*self.validation).clamp(max=10).sum(-1).mean(0)
        require_finite([loss := losses.mean()], "The validation loss")
        self.linear = losses if self.linear is None else self.linear
        # A few rows cannot show that the networks help, and then the linear model stands.
        gain = self.linear - losses
        is_shown = gain.mean() >= 2 * gain.std(correction=0) / len(gain) ** 0.5
        if loss < self.best_loss and is_shown and (len(gain) >= FEWEST_TO_SHOW or not gain.any()):
            self.best_loss = float(loss)
            self.best_weights = copy.deepcopy(self.regressor.state_dict())
        return loss


class FitModel(Stage):
    """Fit the linear parts exactly, then the networks to what those miss.

    Args:
        width: Size of the two hidden layers.
        members: Size of the ensemble.
        lags: Past steps of each action and exogenous column. By default, chosen from the logs.
        batch_rows: Rows for each member in an update.
        learning_rate: Peak learning rate of AdamW.
        weight_decay: Weight decay of AdamW.
    """

    EPOCHS = 20

    def __init__(
        self,
        width: PositiveInt = 64,
        members: PositiveInt = 4,
        lags: PositiveInt | None = None,
        batch_rows: PositiveInt = 256,
        learning_rate: PositiveFloat = 5e-3,
        weight_decay: NonNegativeFloat = 0.05,
    ) -> None:
        super().__init__(learning_rate, weight_decay)
        self.width, self.members, self.lags, self.batch_rows = width, members, lags, batch_rows

    @torch.no_grad()
    def prepare(self, logs: Logs) -> None:
        schema, episodes = logs.schema, logs.episodes
        reach = choose_reach(schema, episodes, logs.rows("train"), self.lags)
        memory = Memory(schema, reach)
        self.train_logs, self.validation_logs = both = [
            Recording.of(memory, episodes, logs.rows(name), schema.series)
            for name in ("train", "validation")
        ]
        is_exact = exact(schema, memory, schema.reward_terms, both[0], both[0].reward)
        sizes = Sizes(
            reach=reach,
            width=self.width,
            members=self.members,
            exact=is_exact,
            can_end=bool(both[0].ends.any()),
        )
        self.model = model = ContinuousModel(schema, sizes)

        pairs = [(part, part.settled(model.warm_up)) for part in both]
        steps = [model.examples(part, rows) for part, rows in pairs]
        choices = [
            (memory.features(part.history)[rows], part.control[rows]) for part, rows in pairs
        ]
        self.doubt = model.dynamics.adapt(*steps[0], ~memory.reading(set(schema.setpoints)))
        model.practice.adapt(*choices[0])
        group = both[0].group[pairs[0][1]]
        self.lessons = {
            "dynamics": Lesson(model.dynamics, steps[0], steps[1], group),
            "practice": Lesson(model.practice, choices[0], choices[1], group),
        }
        self.updates_per_epoch = min(300, 5 + len(group) // 100)
        self.validate()  # The linear model alone is a candidate too.

    def loss(self) -> tuple[Tensor, Metrics]:
        parts = {
            name: lesson.loss(self.share_of(self.batch_rows))
            for name, lesson in self.lessons.items()
        }
        return parts["dynamics"] + parts["practice"], parts

    def validate(self) -> Metrics:
        return {name: lesson.validate() for name, lesson in self.lessons.items()}

    @torch.no_grad()
    def on_train_end(self) -> None:
        super().on_train_end()
        self.validate_last()
        for lesson in self.lessons.values():
            lesson.regressor.load_state_dict(lesson.best_weights)
        model, train = self.model.eval().requires_grad_(False), self.train_logs
        self._correlate(*self.lessons["dynamics"].validation)
        # The doubt was drawn for the linear part's errors, most of which the networks may explain.
        noise = model.dynamics(self.lessons["dynamics"].validation[0]).noise.flatten(0, 1)
        model.dynamics.weight += self.doubt * (noise.median(0).values / model.dynamics.unit).clamp(
            max=1
        )
        self.effects = find_effects(model, train)
        if refine(model, train, self.validation_logs, self.effects):
            self.effects = find_effects(model, train)
        starts = model.starts_in(train)
        some = starts[torch.randperm(max(STARTS, len(starts)))[:STARTS] % len(starts)]
        for kept, part in zip(model.starts, take(train.history, some), strict=True):
            kept.copy_(part)

    def _correlate(self, inputs: Tensor, targets: Tensor) -> None:
        n, guess = len(self.model.numbers), self.model.dynamics(inputs)
        error = ((targets - guess.mean) / guess.noise).mean(0)[:, :n].nan_to_num().clamp(-4, 4)
        root = torch.linalg.cholesky(error.T @ error + n * torch.eye(n))
        self.model.mixing.copy_((root / root.norm(dim=1, keepdim=True)).T)
