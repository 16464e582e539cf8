"""The gradient through one Bellman backup, taken on the values themselves and not on weights.

It is the first term of the exact gradient of a tabular planner, and needs no imagined steps.
"""

import torch
from torch import Tensor

from worldmodel.draws import sample
from worldmodel.dynamics.encoder import State
from worldmodel.dynamics.model import WorldModel
from worldmodel.dynamics.transition import Prediction
from worldmodel.networks import pick


def backup(model: WorldModel, predicted: Prediction, step: Tensor) -> Tensor:
    """[B] The expected reward plus the expected worth of the next cell."""
    end, reward = model.dynamics.reward.expected(predicted.reward)
    goes_on = (1 - end) * (step + 1 < (model.schema.horizon or torch.inf))
    return reward + goes_on * (predicted.prototypes.softmax(-1) @ model.dynamics.worth)


def backed_up(
    model: WorldModel, state: State, q: Tensor, policy: Tensor, action: Tensor, own: Prediction
) -> Tensor:
    """q [B, A] unchanged, with the gradient of its backup. `own` is predicted for `action`.

    Backing up every action costs too much. The logged one and one other, weighted by its chance
    of being drawn from `policy`, give the same gradient on average.
    """
    logged = action.clamp(min=0)[:, None]
    others = policy.add(1e-6).scatter(1, logged, 1e-12)
    other = sample(others)
    weight = others.sum(-1) / pick(others, other)
    both = backup(model, own, state.step), backup(model, model.dynamics(state, other), state.step)
    change = torch.stack([both[0], weight * both[1]], dim=1)
    return q.scatter_add(1, torch.cat([logged, other[:, None]], 1), change - change.detach())
