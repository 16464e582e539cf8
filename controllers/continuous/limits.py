"""Limits on costs and on unsupported steps: prices in the loss, set by dual ascent on audits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from controllers import audit
from controllers.audit import SUPPORT, Demands
from worldmodel.continuous.costs import Costs
from worldmodel.continuous.pilot import Pilot
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.rollout import Course, fly
from worldmodel.devices import can_look

AUDITED_STEPS, SCORED_STEPS = 4000, 768
FIRST_PRICE, HIGHEST_PRICE, RISE, FALL = 0.05, 300.0, 1.6, 0.8
"""Prices are in deviations of a step's reward, for each unit of a step's cost."""
STRESS = 0.25
"""The share by which the noise grows, for each standard error of a constraint's margin."""
ROUNDING = 1e-3
"""The share of a cost's unit that an episode may exceed a limit by, so that zero can be kept."""


class Reading(NamedTuple):
    """The deployed policy in the model."""

    value: Tensor
    cost: Tensor
    """[C] An episode's total."""
    margin: Tensor
    excess: Tensor
    """[C] In each cost's unit. Positive where a limit is broken."""


class Limits:
    """The constraints' costs, and then the guardian's if there is one."""

    @torch.no_grad()
    def __init__(
        self, pilot: Pilot, train: Recording, validation: Recording, demands: Demands, costs: Costs
    ) -> None:
        model, constraints = pilot.model, demands.constraints
        self.pilot, self.train, self.steps = pilot, train, model.sizes.reach.longest
        self.costs = costs
        self.names = [*constraints, *([SUPPORT] if pilot.guardian else [])]
        starts = model.starts_in(train)
        self.starts = starts[torch.randperm(len(starts))[: max(16, AUDITED_STEPS // self.steps)]]
        self.n_held_out = len(validation.group.unique())

        rows, inside = train.ahead(starts[torch.randperm(len(starts))[:2000]], self.steps)
        usual = train.cost.nanmean(0).nan_to_num()
        logged = (torch.where(train.cost.isnan(), usual, train.cost)[rows] * inside[..., None]).sum(
            1
        )
        whole = self.steps / inside.sum(1).float().mean() if model.schema.series else 1.0
        limits = [
            float(whole * mean) if c.limit == "logged" else c.limit
            for c, mean in zip(constraints.values(), logged.mean(0), strict=True)
        ]
        margins, units = [c.margin for c in constraints.values()], []
        for column in train.cost.T:
            paid = column[column.isfinite() & (column != 0)]
            units.append(float(paid.abs().mean()) if len(paid) else 1.0)
        if pilot.guardian:
            rate = pilot.guardian.rate * float(whole * inside.sum(1).float().mean())
            limits.append(max(2 * rate, rate + 0.02) if demands.chance is None else demands.chance)
            margins, units = [*margins, 0.0], [*units, 1.0]
        self.limit, self.sigmas, self.unit = map(torch.tensor, (limits, margins, units))
        self.price = torch.zeros(len(self.names))
        self.findings: dict[str, dict[str, Any]] = {}

    def charge(self, course: Course) -> Tensor:
        """The priced costs of a mean step."""
        n = course.cost.shape[-1]
        charge = course.total(course.cost).mean(0) @ (self.price / self.unit)[:n]
        charge = charge / course.reward.shape[1]
        if self.pilot.guardian and (not can_look(self.price) or self.price[n] > 0):
            some = torch.randint(course.reached.numel(), (SCORED_STEPS,))
            latest, control, reached = (
                part.flatten(0, 1)[some] for part in (course.latest, course.control, course.reached)
            )
            below = F.softplus(-self.pilot.margin(latest, control).clamp(min=-1e4), beta=4)
            charge = charge + self.price[n] * (below.log1p() * reached.detach()).mean()
        return charge

    def _totals(self, stress: float) -> tuple[Course, Tensor]:
        """The audit's rollouts, and their total costs [M, B, C]."""
        course, overruled = fly(self.pilot, self.train, self.starts, self.costs, 0, True, stress)
        steps = torch.cat([course.cost, overruled[..., None]], -1)[..., : len(self.names)]
        return course, course.total(steps).unflatten(0, (self.pilot.model.sizes.members, -1))

    def read(self, discount: float) -> Reading:
        """The margin is for the model's error. It counts as no surer than a measurement on as many
        groups as the validation split has, nor than its members' agreement. A rare cost would
        have no margin then, so it must also keep its limit under more noise."""
        course, totals = self._totals(stress=1.0)
        cost, apart = totals.mean((0, 1)), totals.mean(1)
        scatter = (totals - cost).square().mean((0, 1)) / min(self.n_held_out, len(self.starts))
        margin = self.sigmas * (scatter + (apart - cost).square().mean(0)).sqrt()
        if self.sigmas.any():
            stressed = self._totals(1 + STRESS * float(self.sigmas.max()))[1].mean((0, 1))
            margin = margin.maximum((stressed - cost) * (self.sigmas > 0))
        excess = (cost + margin - self.limit) / self.unit - ROUNDING
        return Reading(course.value(discount).mean(), cost, margin, excess)

    def adjust(self, reading: Reading) -> None:
        raised = (RISE * self.price).clamp(FIRST_PRICE, HIGHEST_PRICE)
        self.price = torch.where(reading.excess > 0, raised, FALL * self.price)

    def record(self, reading: Reading) -> None:
        warned = [name for name in self.names if name != SUPPORT]
        self.findings = audit.findings(
            self.names, self.limit, self.price, audit.Reading(*reading[1:]), warned
        )
