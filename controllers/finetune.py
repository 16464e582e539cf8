"""The `finetune` stage: change the world model so that the policy planned in it does better."""

from typing import Any, Literal

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.func import functional_call

from controllers.planning import Controller
from controllers.tuning import conditions, gradients
from controllers.tuning.backup import backed_up
from controllers.tuning.objectives import Batch, Objective, ObjectiveName, objectives_for
from controllers.tuning.shrinkage import choose_pseudo_count, errors_by_pair
from controllers.validation import Earlier
from evaluation.annotations import Notes
from worldmodel.dynamics.transition import Followed
from worldmodel.logs.batches import Shuffled
from worldmodel.logs.episodes import Episodes
from worldmodel.logs.pieces import in_pieces
from worldmodel.training import Metrics, Stage, warm_then_cool
from worldmodel.tuples import take

ONE_SIDED_5_PERCENT = 1.645
SOFTEN = 20.0
"""The objective's policy is this much softer than the deployed one, whose gradient vanishes."""
TILT_RATE = 0.006
"""The tilt's learning rate, as a change in value over the one-step error's deviation."""
MODEL_SHARE = 0.7
"""The model stops changing this far through the stage, so that the planner can catch up."""
SAMPLES, ROLLOUT, MONITORED_ROWS = 128, 3, 8192


class FineTune(Stage):
    """Decision-focused learning (Wang et al., 2021), alternating with the planner.

    The gradient of the policy's value on logged episodes flows through the planner into the
    prediction heads. The controller keeps training in the changing model, so the final one is
    planned in it.

    Args:
        decision_weight: Weight of the policy's estimated value.
        likelihood_weight: Weight of the likelihood, which keeps the model a simulator.
        learning_rate: Peak learning rate of the heads' shared weights.
        batch_rows: Logged steps in an update.
        objective: The estimate of the policy's value: `dr`, `wis` or `c_pdis`.
        ess_penalty: For `wis` and `c_pdis`, the weight of the penalty on a small ESS.
        gradient: Through one Bellman `backup`, through `unrolled` steps of the planner, or
            implicit with an `identity` or a `woodbury` Hessian.
        condition: What the last three hold the planner to. By default, what it was trained on.
        steps: Planner steps that are unrolled.
        damping: The multiple of the identity in the Hessian.
        refit: Whether to start from a new model, if this one was spent on irrelevant columns.
    """

    EPOCHS = 4

    def __init__(
        self,
        decision_weight: NonNegativeFloat = 1.0,
        likelihood_weight: NonNegativeFloat = 1.0,
        learning_rate: PositiveFloat = 5e-5,
        batch_rows: PositiveInt = 1024,
        objective: ObjectiveName = "dr",
        ess_penalty: NonNegativeFloat = 1.0,
        gradient: Literal["backup", "unrolled", "identity", "woodbury"] = "backup",
        condition: Literal["bellman", "policy_gradient"] | None = None,
        steps: PositiveInt = 3,
        damping: PositiveFloat = 1.0,
        refit: bool = True,
    ) -> None:
        super().__init__(learning_rate, weight_decay=0.0)
        self.decision_weight, self.likelihood_weight = decision_weight, likelihood_weight
        self.batch_rows, self.objective, self.ess_penalty = batch_rows, objective, ess_penalty
        self.gradient, self.condition, self.refit = gradient, condition, refit
        self.steps, self.damping = steps, damping

    @torch.no_grad()
    def prepare(self, controller: Controller, earlier: Earlier, notes: Notes | None = None) -> None:
        """The trained controller and its model are changed in place."""
        imagination, self.controller, self.earlier = controller.imagination, controller, earlier
        self.simulator, train = imagination.simulator, imagination.logs
        self.dynamics = self.simulator.model.dynamics
        self.updates_per_epoch = controller.updates_per_epoch
        source, among = train.episodes.numbered(), torch.arange(len(train.episodes))
        if is_stepwise := self.objective == "dr":  # The others compare whole episodes.
            source, among = in_pieces(source, among, self.simulator.model.encoder.layout.gaps)
        rows = self.share_of(self.batch_rows)
        self.batches = Shuffled(source, rows, exact=is_stepwise, among=self.shard(among))
        self.trust = controller.rule.trust.clone()
        self.infeasible = controller.lagrangian.infeasible
        self.doubted = controller.rule.left | (controller.rule.trust < 1)
        controller.unsettle()
        self.objectives = objectives_for(self.objective, self.ess_penalty, controller, notes)
        self.monitored = [
            next(Shuffled(objective.logs.episodes.numbered(), MONITORED_ROWS))
            for objective in self.objectives
        ]
        q, policy = controller.read(train)
        value, cell = (policy * q).sum(-1), train.situation.cell
        cell_value = torch.full_like(self.dynamics.worth, value.mean().item())
        cell_value.scatter_reduce_(0, cell, value, "mean", include_self=False)
        imagination.cell_value = cell_value
        self.dynamics.worth.copy_(train.discount * cell_value)
        self.dynamics.requires_grad_(True)
        self.dynamics.tilt.requires_grad_(imagination.discrete)

        errors = [errors_by_pair(controller, logs) for logs in (train, controller.validation)]
        self.noise = max(float(errors[0][0].square().mean()), (0.01 * train.scale) ** 2)
        self.pseudo_count = choose_pseudo_count(*errors)

    def loss(self) -> tuple[Tensor, Metrics]:
        planning, _ = self.controller.whole_loss()
        if self.progress >= MODEL_SHARE:
            return planning, {"planning": planning.detach()}
        objective, episodes = self.objectives[0], next(self.batches)
        value, likelihood = self.measure(objective, episodes)
        # In these units the value's gradient is as large as the likelihood's along the tilt.
        per_row = len(episodes) / episodes.n_rows
        unit = per_row * SOFTEN * self.controller.rule.temperature / self.noise
        # As if each cell and action had `pseudo_count` more steps that agreed with the old model.
        prior = self.pseudo_count * self.noise * self.dynamics.tilt.square().sum() / 2
        prior = prior / objective.logs.episodes.n_rows
        loss = self.likelihood_weight * (likelihood + prior)
        loss = loss - self.decision_weight * (unit * value - prior)
        metrics = {"planning": planning, "value": value, "likelihood": likelihood}
        return planning + loss, {
            name: metric.detach() for name, metric in metrics.items()
        } | self.controller.lagrangian.metrics

    def measure(self, objective: Objective, episodes: Episodes) -> tuple[Tensor, Tensor]:
        """The objective and the likelihood loss, each with its gradient in the model."""
        rule, batch = self.controller.rule, Batch.of(self.controller, objective.logs, episodes)
        state = take(objective.logs.state, batch.rows)
        predicted = self.dynamics(state, episodes.action)
        losses = self.dynamics.losses(state, predicted, Followed.of(episodes))
        likelihood = torch.stack(list(losses.values())).sum(0).mean()

        def softened(q: Tensor) -> Tensor:
            return rule.tilt(q, batch.now, SOFTEN).exp()

        if self.gradient == "backup" or not torch.is_grad_enabled():
            model = self.simulator.model
            q = backed_up(model, state, batch.q, softened(batch.q), episodes.action, predicted)
            return objective(softened(q), batch), likelihood

        controller, some = self.controller, torch.randint(episodes.n_rows, (SAMPLES,))
        start = take(state, some), episodes.obs[some]
        own = "bellman" if rule.values is controller.critic else "policy_gradient"
        if (self.condition or own) == "bellman":
            values, (steps,) = controller.critic, conditions.branch(controller, *start, length=1)
            condition = conditions.bellman(values, rule, steps)
        else:
            values, rollouts = rule.values, conditions.branch(controller, *start, length=ROLLOUT)
            choices = conditions.first_choice(controller, rollouts)
            condition = conditions.policy_gradient(values, choices)

        def evaluate(weights: gradients.Weights) -> Tensor:
            return objective(softened(functional_call(values, weights, (batch.now,))), batch)

        return self._through(condition, evaluate), likelihood

    def _through(self, condition: gradients.Condition, evaluate: gradients.Evaluate) -> Tensor:
        if self.gradient != "unrolled":
            return gradients.implicit(
                condition, evaluate, self.damping, self.gradient == "woodbury"
            )
        rate = 1 / (gradients.curvature(condition) + self.damping)
        value = gradients.unrolled(condition, evaluate, self.steps, rate)
        # A few short steps move the planner little, so the gradient is scaled to the implicit one.
        return value.detach() + (value - value.detach()) / (self.steps * rate * self.damping)

    def validate(self) -> Metrics:
        for i, split in enumerate(("train", "validation")):
            value, likelihood = self.measure(self.objectives[i], self.monitored[i])
            both = {f"objective/{split}": value.float(), f"likelihood/{split}": likelihood}
            self.log_dict(both, batch_size=1)
        change, error = self.earlier.gain_of(self.controller.rule)
        return self.controller.validate() | {"change": change, "change_error": error}

    def on_train_end(self) -> None:
        super().on_train_end()
        self.dynamics.requires_grad_(False)
        controller = self.controller
        controller.settle()
        # What has passed its check does not sit it again, to fail it by chance.
        controller.rule.left &= self.doubted
        controller.rule.trust.clamp_(min=self.trust)
        controller.keep_limits()
        keeps_limits = controller.lagrangian.infeasible <= self.infeasible
        change, error = map(float, self.earlier.gain_of(controller.rule))
        # Validation is too noisy to confirm a small gain, so only a sign of harm undoes the work.
        self.outcome: dict[str, Any] = {
            "kept": keeps_limits and change >= -ONE_SIDED_5_PERCENT * error,
            "keeps_limits": keeps_limits,
            "change": change,
            "standard_error": error,
        }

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
