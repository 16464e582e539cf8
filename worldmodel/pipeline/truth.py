"""Score a finished policy in a built-in process. Nothing that is learned or decided reads this."""

import logging

import numpy as np

from worldmodel import processes
from worldmodel.pipeline.config import Config
from worldmodel.policy import Policy
from worldmodel.processes.rollouts import returns

log = logging.getLogger(__name__)
EPISODES = 40_000


def true_value(config: Config, policy: Policy) -> dict[str, float]:
    """Empty unless the config asks of a built-in process the very question that it answers."""
    if config.process is None:
        return {}
    data, env = config.data, processes.make(config.process.name, EPISODES)
    same_question = (
        (data.reward, data.outcome, data.timing) == ("reward", None, "observe_then_act")
        and set(data.roles) <= set(env.process.observations)
        and set(data.actions) == set(env.process.actions)
        and not any(action.is_dose for action in data.actions.values())
    )
    if same_question:
        # Seeds of logs are below 2**31, so these episodes are never the logged ones.
        earned = returns(env, policy, config.discount, seed=2**31 + (config.seed or 0))
        if np.isnan(earned).mean() < 1e-3:
            error = np.nanstd(earned) / EPISODES**0.5
            return {"true_value": float(np.nanmean(earned)), "true_value_error": float(error)}
    log.info("No true value: the config's reward, columns or horizon are not the process's own.")
    return {}
