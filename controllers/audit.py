"""Whether a policy keeps its limits in the world model, with a margin for that model's error."""

import copy
import logging
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evaluation.costs import CostModel
from worldmodel.beliefs import Beliefs
from worldmodel.devices import seeded
from worldmodel.dynamics.model import WorldModel
from worldmodel.networks import Situation
from worldmodel.rollout import spread_starts, visits, whole_episode
from worldmodel.safety import Constraint

log = logging.getLogger("worldmodel.controllers")
SUPPORT = "outside support"
"""The name of the guardian's cost: 1 for each unsupported step."""
LEAST_ALLOWANCE = 0.02
MOST_STEPS, FEWEST_EPISODES, LONGEST_GUARDED = 60_000, 64, 300
TOLERANCE = 1e-3
"""Of a cost's scale."""


class Demands(NamedTuple):
    constraints: Mapping[str, Constraint] = {}
    chance: float | None = None
    """The limit on unsupported steps in an episode. By default, twice logged practice's."""


class Reading(NamedTuple):
    """[C] each: a policy's expected total of each cost in an episode."""

    estimate: Tensor
    margin: Tensor
    excess: Tensor
    """How far the two together are above the limit, in units of the cost's scale."""


def findings(
    names: list[str], limit: Tensor, price: Tensor, reading: Reading, warned: list[str]
) -> dict[str, dict[str, Any]]:
    """What training reached for each limit, in plain values. It warns of some, if infeasible."""
    found = {
        name: {
            "limit": float(limit[i]),
            "reached": float(reading.estimate[i]),
            "margin": float(reading.margin[i]),
            "price": float(price[i]),
            "feasible": bool(reading.excess[i] <= 0),
        }
        for i, name in enumerate(names)
    }
    for name in (name for name in warned if not found[name]["feasible"]):
        text = "%s: a limit of %.3g is infeasible. The nearest was %.3g, plus margin %.2g."
        log.warning(text, name, *(found[name][key] for key in ("limit", "reached", "margin")))
    return found


class Audit:
    """The costs are the constraints', then the guardian's if there is one.

    It keeps its own copy of the model, which no decision gradient reaches.
    """

    def __init__(
        self, model: WorldModel, train: Beliefs, validation: Beliefs, demands: Demands
    ) -> None:
        self.model, self.train, self.demands = copy.deepcopy(model), train, demands
        self.guarded, constraints = model.guard.guardian is not None, demands.constraints
        self.names = [*constraints, *[SUPPORT] * self.guarded]
        self.groups = [len(logs.episodes.group.unique()) for logs in (train, validation)]
        self.ends = bool(model.schema.horizon or model.dynamics.reward.can_end)
        self.cost_model = CostModel(train) if constraints else None
        self.totals = torch.zeros(len(train.episodes), len(self.names))
        """[E, C] Of each training episode, as far as it was logged."""
        self.scale, self.luck = torch.ones(len(self.names)), torch.zeros(len(self.names))
        """[C] `luck` is the variance of logged totals that imagined, expected ones lack."""
        if self.cost_model:
            own = slice(len(constraints))
            filled = self.cost_model.filled(train)
            self.totals[:, own].index_add_(0, train.episodes.episode, filled)
            surprise = filled - self.cost_model.expected(train)
            self.luck[own] = surprise.square().sum(0) / len(train.episodes)
            spread = self.totals[:, own].std(0, correction=0).maximum(self.cost_model.span / 10)
            self.scale[own] = torch.where(spread > 0, spread, 1.0)
        self.steps = (
            whole_episode(model) if constraints else min(whole_episode(model), LONGEST_GUARDED)
        )
        length = min(train.episodes.n_rows / len(train.episodes), self.steps)
        budget = min(MOST_STEPS, 2 * train.episodes.n_rows)
        self.starts = spread_starts(train, max(FEWEST_EPISODES, round(budget / length)))

    def costs(self, at: Situation) -> Tensor:
        """[B, C, A] What each action is expected to cost at once."""
        own = [self.cost_model(at)] if self.cost_model else []
        return torch.cat([*own, *[(~at.supported).float()[:, None]] * self.guarded], dim=1)

    def play(
        self,
        policy: Callable[[Situation], Tensor],
        points: Tensor,
        seen: list[tuple[Situation, Tensor]] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each imagined episode's costs [n, C], and its chance of leaving practice [n].

        The situations that it meets are added to `seen`, for `while_running`.
        """
        totals, departure = torch.zeros(len(points), len(self.names)), torch.zeros(len(points))
        luck = seeded(0)
        for visit in visits(
            self.model, lambda at, _: policy(at), self.train, points, self.steps, generator=luck
        ):
            visit.add_to(totals, (self.costs(visit.at) * visit.chances[:, None]).sum(-1))
            visit.add_to(departure, (visit.chances - visit.at.practice).abs().sum(-1) / 2)
            if seen is not None:
                seen.append((visit.at, visit.running))
        return totals, departure.clamp(max=1)

    @cached_property
    def usual(self) -> Tensor:
        """[C] Logged practice's costs in the model."""
        return self.play(lambda at: at.practice, self.starts)[0].mean(0)

    @cached_property
    def logged(self) -> Tensor:
        """[C] The same in the logs, with the model's rest of each episode that was cut."""
        train, logged = self.train, self.totals.mean(0)
        last = train.episodes.last_rows
        if self.cost_model and len(cut := train.following[last[train.goes_on[last]]]):
            some = cut[torch.randint(len(cut), self.starts.shape)]
            logged += self.play(lambda at: at.practice, some)[0].mean(0) * len(cut) / len(last)
        if self.guarded:
            logged[-1] = self.usual[-1]
        return logged

    @cached_property
    def limit(self) -> Tensor:
        """[C]"""
        limits = [
            float(self.logged[i]) if isinstance(constraint.limit, str) else constraint.limit
            for i, constraint in enumerate(self.demands.constraints.values())
        ]
        if self.guarded:
            usual, chance = float(self.usual[-1]), self.demands.chance
            limits.append(usual + max(usual, LEAST_ALLOWANCE) if chance is None else chance)
        return torch.tensor(limits)

    @torch.no_grad()
    def read(
        self,
        policy: Callable[[Situation], Tensor],
        share: float = 1.0,
        seen: list[tuple[Situation, Tensor]] | None = None,
    ) -> Reading:
        """From this share of the usual number of imagined episodes.

        Near practice the logs correct the model. Away from it they do so only upwards, and the
        model is taken to be no surer than a measurement on as many groups as validate it.
        """
        starts = self.starts[: max(FEWEST_EPISODES, round(share * len(self.starts)))]
        totals, departure = self.play(policy, starts, seen)
        imagined, away, bias = totals.mean(0), departure.mean(), self.logged - self.usual
        alike = (imagined / self.usual).abs().nan_to_num(1).clamp(max=1)
        estimate = imagined + alike * torch.lerp(bias, bias.clamp(min=0), away)

        constraints = self.demands.constraints.values()
        errors = torch.tensor([*(c.margin for c in constraints), *[0.0] * self.guarded])
        # Against `logged`, the error of the logs' own mean is on both sides.
        absolute = torch.tensor(
            [*(c.limit != "logged" for c in constraints), *[False] * self.guarded]
        )
        variance = away * (1 / self.groups[1] + 1 / len(self.starts)) + absolute / self.groups[0]
        margin = errors * ((totals.var(0) + self.luck) * variance).sqrt()
        return Reading(estimate, margin, (estimate + margin - self.limit) / self.scale - TOLERANCE)
