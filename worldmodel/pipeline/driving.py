"""Score controllers in a true process with a continuous action. Nothing learned reads this."""

import logging

import torch
from torch import Tensor

from worldmodel.continuous.policy import ContinuousPolicy
from worldmodel.pipeline.config import Config, load_config
from worldmodel.processes import ProcessConfig, plant, ventilator
from worldmodel.processes.config import DRIVEN
from worldmodel.processes.driven import Drive, Signals

log = logging.getLogger(__name__)
REACTORS = 32


def runs_to_score(process: ProcessConfig) -> int:
    if process.name == "plant":
        return REACTORS
    return ventilator.Breaths.kinds(process.lung or "balloon")


def deployed(policy: ContinuousPolicy, n: int) -> Drive:
    """Through `act`. A plant is taken over with its valve where it stands."""
    state, name = policy.start(n), policy.schema.levers[0].name

    def drive(seen: Signals, step: int) -> Tensor:
        nonlocal state
        taken = {name: [plant.FIRST_STEAM] * n} if policy.schema.series and not step else None
        action, state = policy.act({k: v.numpy() for k, v in seen.items()}, state, taken)
        return torch.from_numpy(action[name])

    return drive


def scored(process: ProcessConfig, played: Signals) -> Signals:
    """Without the steps in which a plant settles."""
    first = plant.SETTLING if process.name == "plant" else 0
    return {name: values[:, first:] for name, values in played.items()}


def true_value(config: Config, policy: ContinuousPolicy, steps: int) -> dict[str, float]:
    """Empty unless the config asks of a true process the very question that it answers."""
    process = config.process
    if process is None or process.name not in DRIVEN:
        return {}
    own, data, n = load_config(process.name, {}).data, config.data, runs_to_score(process)
    # Seeds of logs are below 2**31, so these runs are never the logged ones.
    runs = process.driven(n, 2**31 + (config.seed or 0))
    same = all(getattr(own, key) == getattr(data, key) for key in ("reward", "outcome", "timing"))
    same = same and set(data.roles) <= set(runs.see()) and set(data.actions) == {runs.action}
    if not (
        same
        and policy.schema.levers
        and steps <= runs.steps - plant.SETTLING * policy.schema.series
    ):
        log.info(
            "No true value: the config's reward, columns or horizon are not the process's own."
        )
        return {}
    rewards = scored(process, runs.play(deployed(policy, n)))["reward"].unfold(1, steps, steps)
    rewards = rewards if policy.schema.series else rewards[:, :1]
    values = (rewards @ config.discount ** torch.arange(steps).double()).mean(1)
    # The lungs have no noise, and every kind of breath is played.
    error = float(values.std() / n**0.5) if process.name == "plant" else 0.0
    return {"true_value": float(values.mean()), "true_value_error": error}
