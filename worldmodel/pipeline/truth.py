"""Score a finished policy in a true process. Nothing that is learned or decided reads this."""

import logging
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from worldmodel.logs.rulebook import Deadlock
from worldmodel.pipeline.config import Config
from worldmodel.policy import Policy
from worldmodel.processes import ProcessConfig
from worldmodel.processes.config import DRIVEN, TABULAR
from worldmodel.processes.env import Columns
from worldmodel.processes.rollouts import log_episodes, returns
from worldmodel.products import products

log = logging.getLogger(__name__)
EPISODES = {
    "sepsis": 20_000,
    "icu-sepsis": 20_000,
    "gymic": 20_000,
    "overdose": 4000,
    "gymnasium": 2000,
}


@products(repeated=False)
def true_value(config: Config, policy: Policy, share: float = 1.0) -> dict[str, float]:
    """Empty unless the config asks of a true process the very question that it answers.

    It runs this share of the process's usual episodes.
    """
    if config.process is None or config.process.name in DRIVEN:
        return {}
    data, process = config.data, config.process
    env = process.make(1)
    same_question = (
        (data.reward, data.outcome, data.timing) == ("reward", None, "observe_then_act")
        and set(data.roles) <= set(env.columns)
        and set(data.actions) == set(env.actions)
        and not any(action.is_dose for action in data.actions.values())
    )
    if same_question:
        # Seeds of logs are below 2**31, so these episodes are never the logged ones.
        batches = process.batches(round(share * EPISODES[process.name]), 2**31 + (config.seed or 0))
        try:
            earned = np.concatenate([returns(e, policy, config.discount, s) for _, e, s in batches])
        except Deadlock as deadlock:
            log.warning("No true value: a true episode reached a step where %s", deadlock.problem)
            return {}
        if np.isnan(earned).mean() < 1e-3:
            error = np.nanstd(earned) / len(earned) ** 0.5
            return {"true_value": float(np.nanmean(earned)), "true_value_error": float(error)}
    log.info("No true value: the config's reward, columns or horizon are not the process's own.")
    return {}


def memoryless_value(
    process: ProcessConfig, choose: Callable[[Columns], NDArray], share: float = 1.0
) -> float:
    """The undiscounted value of a function from observations to probabilities [B, A].

    It is exact for a tabular process. Any other runs this share of its usual episodes.
    """
    if process.name in TABULAR:
        return process.process.value(choose(process.process.observations))
    n = round(share * EPISODES[process.name])
    tables = (
        log_episodes(env, lambda seen, _: (choose(seen), {}), seed)
        for _, env, seed in process.batches(n, seed=2**31)
    )
    return sum(float(table["reward"].sum()) for table in tables) / n


def baselines(process: ProcessConfig) -> dict[str, float]:
    """The values of a built-in process's logged, random and best constant policies."""

    def fixed(chances: NDArray, share: float = 1.0) -> float:
        return memoryless_value(
            process, lambda seen: np.tile(chances, (len(next(iter(seen.values()))), 1)), share
        )

    each = np.eye(process.make(1).n_actions)
    random = fixed(each.mean(0))
    logged = process.process.value(process.logging_policy()) if process.name in TABULAR else random
    best = max(each, key=lambda action: fixed(action, share=0.2))
    return {"logged": logged, "random": random, "best constant": fixed(best)}
