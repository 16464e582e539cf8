"""The `finetune` stage: change the world model so that the policy planned in it does better."""

import copy

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from controllers.planning import Controller
from controllers.validation import gain_by_step, mean_and_error
from evaluation.estimators import LARGEST_RATIO, one_step_dr
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.model import WorldModel
from worldmodel.dynamics.transition import Followed, Prediction
from worldmodel.networks import pick, sample, take
from worldmodel.training import Metrics, Stage, warm_then_cool

ONE_SIDED_5_PERCENT = 1.645
SOFTEN = 10.0
"""The objective's policy is this much softer than the deployed one, whose gradient vanishes."""
PSEUDO_COUNTS = [1e4, 1600, 400, 200, 100, 50, 25]
TILT_RATE = 0.006
"""The tilt's learning rate, as a change in value over the one-step error's deviation."""
MODEL_SHARE = 0.7
"""The model stops changing this far through the stage, so that the planner can catch up."""


class FineTune(Stage):
    """Decision-focused learning (Wang et al., 2021), alternating with the planner.

    The planner's values solve Q = T(model) Q. Each update differentiates one backup T, the first
    term of that fixed point's implicit gradient. The gradient of the policy's doubly robust value
    on logged steps flows through the rule and that backup into the prediction heads. The
    controller keeps training in the changing model, so the final one is planned in it.

    Args:
        decision_weight: Weight of the policy's estimated value.
        likelihood_weight: Weight of the likelihood, which keeps the model a simulator.
        learning_rate: Peak learning rate of the heads' shared weights.
        batch_rows: Logged steps in an update.
    """

    EPOCHS = 4

    def __init__(
        self,
        decision_weight: NonNegativeFloat = 1.0,
        likelihood_weight: NonNegativeFloat = 1.0,
        learning_rate: PositiveFloat = 5e-5,
        batch_rows: PositiveInt = 1024,
    ) -> None:
        super().__init__(learning_rate, weight_decay=0.0)
        self.decision_weight, self.likelihood_weight = decision_weight, likelihood_weight
        self.batch_rows = batch_rows

    @torch.no_grad()
    def prepare(self, model: WorldModel, controller: Controller, train: Beliefs) -> None:
        """`controller` is trained, and plans in `model`. Both are changed in place."""
        self.dynamics, self.controller, self.logs = model.dynamics, controller, train
        self.followed, self.horizon = Followed.of(train.episodes), model.schema.horizon
        self.earlier = controller.read(controller.validation)
        self.earlier_weights = copy.deepcopy(self.state_dict())
        self.updates_per_epoch = controller.updates_per_epoch
        self.waiting = torch.empty(0, dtype=torch.long)

        controller.unsettle()
        q, policy = controller.read(train)
        value, cell = (policy * q).sum(-1), train.situation.cell
        cell_value = torch.full_like(self.dynamics.worth, value.mean().item())
        cell_value.scatter_reduce_(0, cell, value, "mean", include_self=False)
        controller.imagination.cell_value = cell_value
        self.dynamics.worth.copy_(train.discount * cell_value)
        self.dynamics.requires_grad_(True)

        errors = _errors(controller, train)
        self.noise = max(float(errors[0].square().mean()), (0.01 * train.scale) ** 2)
        self.pseudo_count = choose_pseudo_count(errors, _errors(controller, controller.validation))

    def loss(self) -> tuple[Tensor, Metrics]:
        planning, _ = self.controller.loss()
        if self.progress >= MODEL_SHARE:
            return planning, {"planning": planning.detach()}
        value, likelihood = self.objectives(self._next_rows())
        # In these units the value's gradient is as large as the likelihood's along the tilt.
        unit = SOFTEN * self.controller.rule.temperature / self.noise
        # As if each cell and action had `pseudo_count` more steps that agreed with the old model.
        prior = self.pseudo_count * self.noise * self.dynamics.tilt.square().sum() / 2
        loss = (
            self.likelihood_weight * likelihood
            - self.decision_weight * unit * value
            + (self.likelihood_weight + self.decision_weight) * prior / self.logs.episodes.n_rows
        )
        metrics = {"planning": planning, "value": value, "likelihood": likelihood}
        return planning + loss, {name: metric.detach() for name, metric in metrics.items()}

    def objectives(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """On these logged rows: the policy's value beyond the critic's, and the likelihood loss."""
        logs, rule, critic = self.logs, self.controller.rule, self.controller.critic
        state, now = take(logs.state, rows), take(logs.situation, rows)
        real = take(self.followed, rows)
        with torch.no_grad():
            q, after = critic(now), take(logs.situation, logs.following[rows])
            next_value = (rule(after) * critic(after)).sum(-1)
            realised = logs.reward[rows] + logs.discount * logs.goes_on[rows] * next_value
            # Backing up every action costs too much. The logged one and one other, weighted by
            # its chance of being drawn, give the same gradient on average.
            logged = real.action.clamp(min=0)[:, None]
            others = rule.tilt(q, now.practice, SOFTEN).exp().add(1e-6).scatter(1, logged, 1e-12)
            other = sample(others)

        predicted = self.dynamics(state, real.action)
        backup = self.backup(predicted, state.step)
        other_backup = self.backup(self.dynamics(state, other), state.step)
        weight = others.sum(-1) / pick(others, other)
        planned = q.scatter_add(1, logged, (backup - backup.detach())[:, None]).scatter_add(
            1, other[:, None], (weight * (other_backup - other_backup.detach()))[:, None]
        )
        policy = rule.tilt(planned, now.practice, SOFTEN).exp()
        propensity = logs.propensity[rows].clamp(min=1 / LARGEST_RATIO)
        value = one_step_dr(policy, q, real.action, propensity, realised)
        # The rule already weighs the critic's opinion against the cost of departing from
        # practice. Only what the logs add to that opinion should move the model.
        added = (value - (policy * q).sum(-1)) * (real.action >= 0)
        losses = self.dynamics.losses(state, predicted, real)
        return added.mean(), torch.stack(list(losses.values())).sum(0).mean()

    def backup(self, predicted: Prediction, step: Tensor) -> Tensor:
        """[B] The expected reward plus the expected worth of the next cell."""
        end, reward = self.dynamics.reward.expected(predicted.reward)
        goes_on = (1 - end) * (step + 1 < (self.horizon or torch.inf))
        return reward + goes_on * (predicted.prototypes.softmax(-1) @ self.dynamics.worth)

    def _next_rows(self) -> Tensor:
        if not len(self.waiting):
            self.waiting = torch.randperm(self.logs.episodes.n_rows)
        rows, self.waiting = self.waiting[: self.batch_rows], self.waiting[self.batch_rows :]
        return rows

    def validate(self) -> Metrics:
        change, error = self.change()
        return self.controller.validate() | {"change": change, "change_error": error}

    @torch.no_grad()
    def change(self) -> tuple[Tensor, Tensor]:
        """The gain over the earlier controller on validation logs, and its standard error.

        The earlier critic is the judge, since one that had been led astray would approve.
        """
        logs = self.controller.validation
        policy = logs.apply(self.controller.rule)
        return mean_and_error(gain_by_step(logs, *self.earlier, policy), logs)

    def on_train_end(self) -> None:
        super().on_train_end()
        self.controller.settle()
        change, error = map(float, self.change())
        # Validation is too noisy to confirm a small gain, so only a sign of harm undoes the work.
        self.outcome = {
            "kept": change >= -ONE_SIDED_5_PERCENT * error,
            "change": change,
            "standard_error": error,
        }
        if not self.outcome["kept"]:
            self.load_state_dict(self.earlier_weights)
        self.dynamics.requires_grad_(False)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        tilt, planner = self.dynamics.tilt, self.controller
        shared = [p for p in self.dynamics.parameters() if p is not tilt]
        groups = [
            {"params": shared, "lr": self.learning_rate},
            {"params": [tilt], "lr": TILT_RATE / self.noise**0.5},
            {"params": planner.parameters(), "lr": planner.learning_rate / 3},
        ]
        optimizer = torch.optim.Adam(groups, fused=True)
        total = max(1, self.trainer.estimated_stepping_batches)
        factors = [
            lambda i, share=share: warm_then_cool(i / total / share)
            for share in (MODEL_SHARE, MODEL_SHARE, 1.0)
        ]
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, list(factors))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def choose_pseudo_count(train: tuple[Tensor, Tensor], validation: tuple[Tensor, Tensor]) -> float:
    """The shrinkage at which each pair's mean training error best predicts validation errors.

    Each argument holds the errors [N] and the index of their cell and action [N].
    """
    (error, pair), (held_out, held_out_pair) = train, validation
    size = int(torch.cat([pair, held_out_pair]).max()) + 1
    total, count = pair.bincount(error, size), pair.bincount(minlength=size)
    candidates = torch.tensor(PSEUDO_COUNTS)[:, None]
    guess = total[held_out_pair] / (count[held_out_pair] + candidates)
    return PSEUDO_COUNTS[(held_out - guess).square().sum(-1).argmin()]


def _errors(controller: Controller, logs: Beliefs) -> tuple[Tensor, Tensor]:
    """The critic's one-step error at each recorded action, and its cell and action as one index."""
    episodes, (q, policy) = logs.episodes, controller.read(logs)
    error = logs.targets(q, policy, trace=0.0) - logs.logged(q)
    pair = logs.situation.cell[: episodes.n_rows] * q.shape[1] + episodes.action
    return error[episodes.acted], pair[episodes.acted]
