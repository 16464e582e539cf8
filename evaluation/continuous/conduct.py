"""Where a controller puts each lever and how far it moves it, beside logged practice."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from worldmodel.continuous.forecasts import Forecasts
from worldmodel.continuous.rollout import Course
from worldmodel.logs.actions import Lever


class Exhibits(NamedTuple):
    """What the report draws. Levers are [steps, D], as z-scores."""

    forecasts: Forecasts | None
    logged: Tensor
    logged_moves: Tensor
    proposed: Tensor
    """In the model's rollouts."""
    proposed_moves: Tensor
    advised: Tensor
    """After each logged history of the test split, beside its `latest` values."""
    latest: Tensor
    taken: Tensor
    log_ratio: Tensor
    """Of those steps, at the widest kernel."""


def describe_levers(levers: list[Lever], exhibits: Exhibits) -> dict[str, Any]:
    found = {}
    for i, lever in enumerate(levers):
        proposed = exhibits.proposed[:, i].double() * lever.std + lever.mean
        proposed = proposed.clamp(lever.low, lever.high)
        slack = 1e-4 * lever.std
        outside = (proposed < lever.least - slack) | (proposed > lever.most + slack)
        moves = {"logged": exhibits.logged_moves, "model_policy": exhibits.proposed_moves}
        found[lever.name] = {
            "logged_range": [lever.least, lever.most],
            "model_range": [float(proposed.min()), float(proposed.max())],
            "model_outside": float(outside.float().mean()),
            "travel": {
                name: float(own[:, i].abs().mean() * lever.std) if len(own) else None
                for name, own in moves.items()
            },
        }
    return found


def lever_steps(course: Course, n: int) -> tuple[Tensor, Tensor]:
    """The levers and their moves, in a sample of the steps by the chance of reaching each."""
    reached = torch.rand(course.reached.shape) < course.reached
    moves = (course.control - course.before)[:, 1:, :n]
    return course.control[..., :n][reached], moves[reached[:, 1:]]
