"""What a world model gets right on held-out logs, and what it believes actions do."""

from typing import NamedTuple

import torch
from torch import Tensor

from worldmodel.beliefs import Beliefs
from worldmodel.devices import seeded
from worldmodel.dynamics.ensemble import END, REWARD, SLOTS
from worldmodel.dynamics.forecasts import Forecasts, forecast, numeric_columns
from worldmodel.dynamics.model import WorldModel
from worldmodel.logs.episodes import Episodes
from worldmodel.networks import pick
from worldmodel.simulator import Simulator
from worldmodel.tuples import take

MOST_ROWS, MOST_CHOICES = 20_000, 12


class Response(NamedTuple):
    """The mean change in the next step if one action column's choice replaced the logged one."""

    column: str
    choices: list[str]
    outputs: list[str]
    effect: Tensor
    """[choices, outputs] In the user's units."""
    error: Tensor
    """The ensemble's standard deviation of it, with the error of sampling."""


class Diagnostics(NamedTuple):
    forecasts: Forecasts | None
    outcomes: dict[str, tuple[Tensor, Tensor]]
    """What was predicted [B], and what happened."""
    responses: list[Response]


def diagnose(model: WorldModel, train: Episodes, logs: Beliefs, origins: int = 2000) -> Diagnostics:
    forecasts = forecast(model, train, logs, origins=origins)
    return Diagnostics(forecasts, outcomes(model, logs), responses(model, logs, origins // 2))


def _some(among: Tensor, most: int) -> Tensor:
    rows = among.nonzero()[:, 0]
    return rows[torch.randperm(len(rows))[:most]]


@torch.no_grad()
def outcomes(model: WorldModel, logs: Beliefs) -> dict[str, tuple[Tensor, Tensor]]:
    """Whether a step ends its episode, and what the steps that end one pay."""
    episodes, head = logs.episodes, model.dynamics.reward
    steps = _some(episodes.acted, MOST_ROWS)
    lasts = _some(episodes.acted & episodes.ends & episodes.reward.isfinite().all(1), MOST_ROWS)
    rows = torch.cat([steps, lasts]).split(4096)
    logits = [model.dynamics(take(logs.state, r), episodes.action[r]).reward for r in rows]
    end = torch.cat([head.expected(part)[0] for part in logits])[: len(steps)]
    paid = torch.cat([head.means(part)[:, 1].sum(-1) for part in logits])[len(steps) :]
    found = {
        "Chance of ending": (end, episodes.ends[steps].float()),
        "Reward at the end": (paid, logs.reward[lasts]),
    }
    return {name: pair for name, pair in found.items() if len(pair[1].unique()) > 1}


@torch.no_grad()
def responses(model: WorldModel, logs: Beliefs, n: int) -> list[Response]:
    schema, rows = model.schema, _some(logs.episodes.acted, n)
    if len(rows) < 2:
        return []
    state, logged = take(logs.state, rows), logs.episodes.action[rows]
    names, to_units = numeric_columns(model)
    seed = int(torch.randint(2**31, ()))

    def following(action: Tensor) -> Tensor:
        """[1 + M, B, outputs] By the simulator, with the same luck each time, then each member."""
        step = Simulator(model).imagine(state, action, generator=seeded(seed))
        members = model.ensemble(state.belief, action)
        reward = torch.cat([step.reward[None], members[..., REWARD]])
        end = torch.cat([step.end[None], members[..., END]])
        slots = torch.cat([model.dynamics.own(step.state.known)[None], members[..., SLOTS]])
        return torch.cat([reward[..., None], end[..., None], slots @ to_units], dim=-1)

    usual, allowed, found = following(logged), model.allowed(state), []
    parts, stride = torch.unravel_index(logged, schema.action_shape), schema.n_actions
    for column, part in zip(schema.actions, parts, strict=True):
        stride //= len(column.values)
        counts, labels, figures = part.bincount(minlength=len(column.values)), [], []
        for choice in counts.topk(min(MOST_CHOICES, len(counts))).indices.sort().values.tolist():
            action = logged + (choice - part) * stride
            change = (following(action) - usual)[:, pick(allowed, action)]
            if (size := change.shape[1]) > 1:
                means = change.mean(1)
                doubt = means[1:].var(0) if model.ensemble.members > 1 else 0
                figures.append(torch.stack([means[0], (doubt + change[0].var(0) / size).sqrt()]))
                labels.append(column.labels[choice])
        if labels:
            outputs = ["Reward", "Chance of ending", *names]
            found.append(Response(column.name, labels, outputs, *torch.stack(figures, 1)))
    return found
