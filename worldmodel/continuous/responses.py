"""Step responses of the model, and of linear models, with their gain and dead time."""

from typing import NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor

from worldmodel.continuous.model import ContinuousModel
from worldmodel.continuous.recording import Recording
from worldmodel.logs.actions import ActionColumn, Lever
from worldmodel.tuples import take

DRAWS, ORIGINS, LONGEST, STEP = 200, 32, 200, 0.5


class Figure(BaseModel):
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: Tensor, low: Tensor, high: Tensor) -> "Figure":
        return cls(value=float(value), low=float(low), high=float(high))


class Response(BaseModel):
    """Of one observation to a lasting step, in its own units for each unit of the action."""

    mean: list[float]
    low: list[float]
    high: list[float]
    gain: Figure | None
    """At the last step. None if the logs show no clear effect."""
    dead_time: Figure | None
    """In steps."""


class Move(NamedTuple):
    """A step in one action column."""

    slots: Tensor
    """[U] True for the column's part of a control."""
    direction: Tensor
    """[U]"""
    unit: float
    """The size of `direction` in the user's units."""
    label: str


def moves(model: ContinuousModel, train: Recording) -> dict[str, Move]:
    """A lever rises. Any other column goes from its commonest choice to the next."""
    schema, each, found = model.schema, torch.eye(model.memory.n_controls), {}
    places = torch.arange(len(each)).split([1] * len(schema.levers) + list(schema.action_shape))
    columns: list[Lever | ActionColumn] = [*schema.levers, *schema.actions]
    for column, place in zip(columns, places, strict=True):
        slots = each[place].any(0)
        if isinstance(column, Lever):
            found[column.name] = Move(slots, each[place[0]], column.std, "a rise of one unit")
            continue
        usual, other = train.control[:, place].sum(0).argsort(descending=True).repeat(2)[:2]
        label = f"a switch from {column.labels[usual]} to {column.labels[other]}"
        found[column.name] = Move(slots, each[place[other]] - each[place[usual]], 1.0, label)
    return found


def linear_response(model: ContinuousModel, weights: Tensor, move: Move, steps: int) -> Tensor:
    """[1 + DRAWS, steps, n] In linear models with these weights."""
    memory, at, numbers, path = model.memory, model.memory.positions(), model.numbers, []
    own, driven = (weights[:, p.flatten(), : len(numbers)] for p in (at.seen[numbers], at.controls))
    seen = torch.zeros(len(weights), len(numbers), memory.outputs.size)
    controls = torch.zeros(at.controls.shape)
    for _ in range(steps):
        controls = memory.inputs(controls, move.direction)
        change = (seen.flatten(1)[:, None] @ own)[:, 0] + controls.flatten() @ driven
        seen = memory.outputs(seen, (seen[..., 0] + change).clamp(-1e4, 1e4))
        path.append(seen[..., 0])
    return torch.stack(path, 1)


def response(model: ContinuousModel, train: Recording, move: Move) -> Tensor:
    """[M, steps, n] In each member: from logged histories, the step against holding still."""
    longest, members = model.sizes.reach.longest, model.sizes.members
    rows = model.starts_in(train)
    rows = rows[torch.linspace(0, len(rows) - 1, ORIGINS).long()]
    held, slots = train.control[rows], move.slots
    if slots[: len(model.schema.levers)].any():
        # Towards the middle of the logged range, where the model knows most.
        size = torch.where(held[:, slots] > 0, -STEP, STEP)
    else:
        held, size = torch.where(slots, move.direction < 0, held), torch.ones(ORIGINS, 1)
    control = torch.cat([held, held + size * move.direction]).repeat(members, 1)
    history, path = take(train.history, rows.repeat(2 * members)), []
    for _ in range(min(LONGEST, longest * (1 + 2 * model.schema.series))):
        fresh = history._replace(age=torch.zeros_like(history.age))
        history, _, following, _ = model.imagine(history, control, fresh)
        before, after = following[:, model.numbers].unflatten(0, (members, 2, -1)).unbind(1)
        path.append(((after - before) / size).mean(1))
    return torch.stack(path, 1)


def dead_time(curves: Tensor) -> Tensor:
    """[S] Of responses [S, steps]: back from where each passes 10% and 30% of its peak, along
    a first-order lag."""
    peak = curves.gather(1, curves.abs().argmax(1, keepdim=True))
    share = torch.nn.functional.pad((curves / peak).nan_to_num(), (1, 0))

    def passes(level: float) -> Tensor:
        after = (share >= level).long().argmax(1, keepdim=True).clamp(min=1)
        high, low = share.gather(1, after), share.gather(1, after - 1)
        return (after - (high - level) / (high - low))[:, 0]

    return (passes(0.1) - 0.42 * (passes(0.3) - passes(0.1))).clamp(min=0)


def describe(own: Tensor, linear: Tensor, misfit: Tensor, is_clear: bool) -> Response:
    """From the members' responses [M, steps] and the linear ones [1 + DRAWS, steps]."""
    mean, ends = own.mean(0), torch.tensor([0.025, 0.975])
    samples = own[torch.arange(DRAWS) % len(own)] + linear[1:] - linear[0]
    both = torch.stack([curves.quantile(ends, dim=0) for curves in (samples, linear[1:])])
    low, high = both[:, 0].amin(0).minimum(mean) - misfit, both[:, 1].amax(0).maximum(mean) + misfit
    if not is_clear:
        low, high = low.clamp(max=0), high.clamp(min=0)
    gain = delay = None
    if is_clear:
        gain = Figure.of(mean[-1], low[-1], high[-1])
        value = dead_time(mean[None])
        spread = torch.cat([value, dead_time(torch.cat([own, linear])).nanquantile(ends)])
        # The construction itself is good to half a step.
        delay = Figure.of(value, (spread.min() - 0.5).clamp(min=0), spread.max() + 0.5)
    curves = {"mean": mean.tolist(), "low": low.tolist(), "high": high.tolist()}
    return Response(**curves, gain=gain, dead_time=delay)
