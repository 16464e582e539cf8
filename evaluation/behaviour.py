"""The probability with which logged practice takes each action."""

from typing import Any

import torch
from torch import Tensor

from worldmodel.beliefs import Beliefs
from worldmodel.logs.episodes import Episodes
from worldmodel.logs.schema import Schema
from worldmodel.networks import pick

POWERS = [0.25, 0.4, 0.55, 0.7, 0.8, 0.9, 0.95, 1.0, 1.05, 1.1, 1.25, 1.5]
BIN_EDGES = [0.003, 0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97]
FLOORS = [1e-6, 1e-4, 1e-3, 0.01, 0.03, 0.1]


def _adjust(practice: Tensor, power: float, floor: float) -> Tensor:
    uniform = (practice > 0) / (practice > 0).sum(-1, keepdim=True).to(practice.dtype)
    return (1 - floor) * (power * practice.log()).softmax(-1) + floor * uniform


def calibrate(validation: Beliefs) -> tuple[float, float]:
    """The sharpening power and the uniform share that best fit actions the model has not seen."""
    episodes = validation.episodes
    practice, action = validation.practice[: episodes.n_rows], episodes.action
    fits, choices = {}, (practice > 0).sum(-1)[episodes.acted]
    for power in POWERS:
        chance = pick(_adjust(practice, power, 0.0), action)[episodes.acted]
        for floor in FLOORS:
            fits[power, floor] = float(((1 - floor) * chance + floor / choices).log().sum())
    return max(fits, key=fits.__getitem__)


def behaviour(logs: Beliefs, calibration: tuple[float, float]) -> Tensor:
    """[N, A] The model's history-dependent copy of practice, calibrated.

    Where the table has propensities, they replace the logged action's entry.
    """
    episodes = logs.episodes
    estimate = _adjust(logs.practice[: episodes.n_rows].double(), *calibration)
    if episodes.propensity is None:
        return estimate
    taken, logged = episodes.action.clamp(min=0)[:, None], episodes.propensity[:, None].double()
    others = estimate.scatter(1, taken, 0.0)
    scaled = others * (1 - logged) / others.sum(-1, keepdim=True).clamp(min=1e-300)
    return torch.where(episodes.acted[:, None], scaled.scatter(1, taken, logged), estimate)


def describe_behaviour(episodes: Episodes, chances: Tensor, schema: Schema) -> dict[str, Any]:
    """From probabilities [N, A]: each choice's mean, and how well they match what was done."""
    chances, action = chances[episodes.acted], episodes.action[episodes.acted]
    means = schema.by_column(chances.mean(0))
    described = {
        "probability": {
            column.name: dict(zip(column.labels, mean.tolist(), strict=True))
            for column, mean in zip(schema.actions, means, strict=True)
        }
    }
    if episodes.propensity is not None:
        return described
    edges, size = torch.tensor(BIN_EDGES), len(BIN_EDGES) + 1
    bins = torch.bucketize(chances, edges)
    count, taken = (b.bincount(minlength=size) for b in (bins.flatten(), pick(bins, action)))
    total, filled = bins.flatten().bincount(chances.flatten(), size), count > 0
    columns = {"predicted": total / count, "observed": taken / count, "count": count}
    return described | {"calibration": {key: v[filled].tolist() for key, v in columns.items()}}
