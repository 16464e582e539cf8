"""The random and the best constant policy, valued in the model."""

from typing import Any

import torch
from torch import Tensor

from evaluation.judge import without_interval
from worldmodel.continuous.memory import History
from worldmodel.continuous.pilot import Pilot
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.rollout import whole
from worldmodel.draws import scattered

MODEL_ONLY = "No interval: only the world model vouches for this figure."
CONSTANTS = 16


def baselines(
    pilot: Pilot, train: Recording, test: Recording, starts: Tensor, discount: float
) -> dict[str, Any]:
    """From the test rows `starts`. The best constant is chosen on training histories."""
    model, actor = pilot.model, pilot.actor
    (low, high, _), one_hots = actor.limits, model.memory.one_hots[:-1]

    def controls(places: Tensor) -> Tensor:
        joint = (places[:, 0] * len(one_hots)).long()
        return torch.cat([low + places[:, 1:] * (high - low), one_hots[joint]], -1)

    def at_random(history: History, *_: object) -> Tensor:
        return controls(torch.rand(len(history.step), 1 + len(low)))

    constants = controls(scattered(CONSTANTS, 1 + len(low)))
    some = model.starts_in(train)[torch.randint(len(model.starts_in(train)), (12,))]
    each = constants.repeat_interleave(len(some), 0).repeat(model.sizes.members, 1)
    tried = whole(model, train, some.repeat(CONSTANTS), lambda *_: each).value(discount)
    best = constants[tried.view(-1, CONSTANTS, len(some)).mean((0, 2)).argmax()]
    policies = {"random": at_random, "best_constant": lambda h, *_: best.expand(len(h.step), -1)}
    return {
        name: by_model(whole(model, test, starts, choose).value(discount))
        for name, choose in policies.items()
    }


def by_model(values: Tensor) -> dict[str, Any]:
    return without_interval(values) | {"reason": MODEL_ONLY}
