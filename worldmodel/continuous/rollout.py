"""Closed-loop rollouts in the learned model. The caller decides if gradients flow."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from worldmodel.continuous.costs import Costs
from worldmodel.continuous.memory import History
from worldmodel.continuous.model import ContinuousModel
from worldmodel.continuous.pilot import Pilot
from worldmodel.continuous.recording import Recording
from worldmodel.devices import seeded
from worldmodel.tuples import take

Choose = Callable[[History, Tensor, int], Tensor]
"""From histories, whether the action before each is known, and the rollout's step, to [B, U]."""


class Place(NamedTuple):
    """Where M * B rollouts stand. Each member has the same B, with the same luck."""

    history: History
    follows: Tensor
    row: Tensor
    """The logged row whose exogenous columns each replays. They hold still after a break."""
    alive: Tensor
    """The chance that the episode has not ended."""

    @classmethod
    def at(cls, logs: Recording, rows: Tensor, members: int) -> "Place":
        rows = rows.repeat(members)
        return cls(take(logs.history, rows), logs.follows[rows], rows, torch.ones(len(rows)))


class Course(NamedTuple):
    """T steps of those rollouts."""

    latest: Tensor
    """[M * B, T, V]"""
    control: Tensor
    before: Tensor
    """[M * B, T, U] The control before each."""
    reward: Tensor
    """[M * B, T]"""
    cost: Tensor
    """[M * B, T, C]"""
    reached: Tensor
    """[M * B, T] The chance of getting to each step, within the steps that count."""
    end: Place

    def value(self, discount: float) -> Tensor:
        return (self.reached * self.reward) @ discount ** torch.arange(self.reward.shape[1]).float()

    def total(self, values: Tensor) -> Tensor:
        """[M * B, C] From [M * B, T, C], undiscounted."""
        return (self.reached[..., None] * values).sum(1)


def roll(
    model: ContinuousModel,
    logs: Recording,
    place: Place,
    choose: Choose,
    steps: int,
    costs: Costs | None = None,
    generator: torch.Generator | None = None,
    stress: float = 1.0,
) -> Course:
    """`stress` multiplies the noise."""
    (history, follows, row, alive), members = place, model.sizes.members
    rows, _ = logs.ahead(row, steps + 1)
    luck = torch.randn(steps, len(row) // members, len(model.numbers), generator=generator)
    # Only what is replayed is gathered.
    given = logs.history._replace(seen=logs.left, controls=logs.left)
    parts = []
    for t, noise in enumerate(stress * luck.repeat(1, members, 1)):
        control = choose(history, follows, t)
        step = model.imagine(history, control, take(given, rows[:, t + 1]), noise, generator)
        inputs = step.inputs if costs and costs.predictor else step.inputs[:, :0]
        sources = history.latest, step.following, control, history.controls[..., 0]
        parts.append((step.guessed, inputs, *sources))
        history, follows = step.history, torch.ones_like(follows)
    guessed, inputs, *stacked = (torch.stack(part, 1) for part in zip(*parts, strict=True))
    reward, end = model.payoff(guessed, *stacked)
    reached = torch.cat([alive[:, None], 1 - end], 1).cumprod(1)
    if not model.schema.series:
        position = place.history.step[:, None] + torch.arange(steps + 1)
        reached = reached * (position < model.sizes.reach.longest)
    cost = costs(inputs, *stacked) if costs else inputs[..., :0]
    after = Place(history, follows, rows[:, -1], reached[:, -1])
    return Course(stacked[0], stacked[2], stacked[3], reward, cost, reached[:, :-1], after)


def whole(
    model: ContinuousModel,
    logs: Recording,
    rows: Tensor,
    choose: Choose,
    costs: Costs | None = None,
    seed: int = 0,
    lead: int = 0,
    stress: float = 1.0,
) -> Course:
    """From logged rows [B] to the horizon, after `lead` steps that do not count."""
    place, steps = Place.at(logs, rows, model.sizes.members), model.sizes.reach.longest
    generator = seeded(seed)
    if lead:
        place = roll(model, logs, place, choose, lead, None, generator, stress).end
    return roll(model, logs, place, choose, steps, costs, generator, stress)


@torch.no_grad()
def fly(
    pilot: Pilot,
    logs: Recording,
    rows: Tensor,
    costs: Costs,
    seed: int = 0,
    settle: bool = False,
    stress: float = 1.0,
) -> tuple[Course, Tensor]:
    """Whole episodes of the deployed policy, and where the guardian overruled it [M * B, T].

    With `settle`, a series is taken over half a window earlier, so that what logged practice left
    behind is not charged to the policy.
    """
    overruled, model = [], pilot.model

    def choose(history: History, follows: Tensor, _: int) -> Tensor:
        decision = pilot(history, follows)
        overruled.append(decision.overruled)
        return decision.control

    lead = model.sizes.reach.longest // 2 if settle and model.schema.series else 0
    course = whole(model, logs, rows, choose, costs, seed, lead, stress)
    return course, torch.stack(overruled[lead:], 1)
