"""Estimates of a policy's value on a batch of logged episodes, differentiable in the policy."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from controllers.planning import Controller
from evaluation import counterfactual
from evaluation.annotations import Notes
from evaluation.augmented import Augmented
from evaluation.behaviour import behaviour, calibrate
from evaluation.estimators import LARGEST_RATIO, Trajectories, one_step_dr
from evaluation.evidence import Evidence
from evaluation.fqe import CriticValues, fit_q
from evaluation.spans import Spans, StepWeights
from worldmodel.beliefs import Beliefs
from worldmodel.logs.episodes import Episodes
from worldmodel.networks import Situation, pick
from worldmodel.tuples import take

ObjectiveName = Literal["dr", "wis", "c_pdis"]


class Batch(NamedTuple):
    """Whole episodes with B rows, as the controller sees them now."""

    episodes: Episodes
    rows: Tensor
    now: Situation
    q: Tensor
    realised: Tensor
    """[B] The reward plus the next value."""

    @classmethod
    @torch.no_grad()
    def of(cls, controller: Controller, logs: Beliefs, episodes: Episodes) -> "Batch":
        """`episodes.source` must hold their rows in `logs`."""
        rows = episodes.source
        now, after = take(logs.situation, rows), take(logs.situation, logs.following[rows])
        later = (controller.rule(after) * controller.critic(after)).sum(-1)
        realised = logs.reward[rows] + logs.discount * logs.goes_on[rows] * later
        return cls(episodes, rows, now, controller.critic(now), realised)


class Objective:
    """The doubly robust gain over practice, summed over each episode's single steps."""

    def __init__(self, logs: Beliefs) -> None:
        self.logs = logs

    def __call__(self, policy: Tensor, batch: Batch) -> Tensor:
        episodes, q = batch.episodes, batch.q
        propensity = self.logs.propensity[batch.rows].clamp(min=1 / LARGEST_RATIO)
        gain = one_step_dr(
            policy - batch.now.practice, q, episodes.action, propensity, batch.realised
        )
        # The rule already weighs the critic's opinion against the cost of departing from
        # practice. Only what the logs add to that opinion should move the model.
        gain = gain - ((policy - policy.detach()) * q).sum(-1)
        return gain @ episodes.acted.to(gain.dtype) / len(episodes)


class WeightedIS(Objective):
    """CWPDIS, less `penalty` deviations of the return over the root of all steps' ESS.

    With annotations it is C-PDIS, normalised in the same way.
    """

    def __init__(self, logs: Beliefs, penalty: float, augmented: Augmented | None = None) -> None:
        super().__init__(logs)
        self.penalty, self.augmented = penalty * logs.scale, augmented

    def terms(self, policy: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """[B] each: the logged action's ratio, the weighted annotations, and their ratios."""
        rows, action = batch.rows, batch.episodes.action.clamp(min=0)
        if (found := self.augmented) is None:
            ratio = pick(policy, action) / self.logs.propensity[rows].clamp(min=1e-8)
            return ratio, 0 * ratio, 0 * ratio
        values = found.values[rows]
        weighing = policy, found.behaviour[rows].clamp(min=1e-8), found.shares[rows], action
        ratio, annotated = counterfactual.step_terms(*weighing, values)
        return ratio, annotated, counterfactual.step_terms(*weighing, values.isfinite().double())[1]

    def __call__(self, policy: Tensor, batch: Batch) -> Tensor:
        episodes, (ratio, *annotations) = batch.episodes, self.terms(policy.double(), batch)
        # Where no action was recorded, the policy is taken to agree with it.
        log_ratio, annotated, annotated_ratio = (
            part * episodes.acted for part in (ratio.clamp(min=1e-30).log(), *annotations)
        )
        # A log that was cut also earns the value of what would have followed.
        earned = torch.where(episodes.is_last, batch.realised, self.logs.reward[batch.rows])
        reward, spans = earned.double(), Spans(episodes.lengths)
        x = Trajectories(log_ratio, reward, 0 * reward, 0 * reward, self.logs.discount, spans)
        value = counterfactual.weighted_c_pdis(x, annotated, annotated_ratio)
        return value - self.penalty / StepWeights(spans, x.log_weight).sizes().sum().sqrt()


@torch.no_grad()
def objectives_for(
    name: ObjectiveName, penalty: float, controller: Controller, notes: Notes | None
) -> list[Objective]:
    """The objective on the controller's training logs, and on its validation logs."""
    train, validation = both = controller.imagination.logs, controller.validation
    if name != "c_pdis" or notes is None:
        return [Objective(logs) if name == "dr" else WeightedIS(logs, penalty) for logs in both]
    # Annotations of logged practice become the policy's by the difference of their values.
    logged_q = fit_q(CriticValues(controller.critic), train, [train.practice])
    objectives = list[Objective]()
    for logs in both:
        (q, policy), chances = controller.read(logs), behaviour(logs, calibrate(validation))
        found = Augmented(Evidence(logs, policy, chances, q, logs.apply(logged_q)[:, 0]), notes)
        has_any = found.values.isfinite().any()
        objectives.append(WeightedIS(logs, penalty, found if has_any else None))
    return objectives
