"""Run a policy in a true process: to write its logs, or to score it."""

from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from numpy.typing import NDArray

from worldmodel.processes.env import ProcessEnv
from worldmodel.processes.tabular import draw

if TYPE_CHECKING:
    from worldmodel.policy import Policy


def log_episodes(env: ProcessEnv, policy: NDArray, seed: int) -> pl.DataFrame:
    """One episode from each environment under a policy [S, A], timed as observe_then_act.

    The column `state` is hidden from any learner, and is for the caller to remove.
    """
    obs, _ = env.reset(seed=seed)
    choices = env.process.actions
    alive, steps = np.arange(env.num_envs), list[pl.DataFrame]()
    while len(alive):
        probabilities = policy[state := env.state[alive]]
        action = np.zeros(env.num_envs, dtype=int)
        action[alive] = chosen = draw(probabilities, env.np_random)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        columns = {
            "episode": alive,
            "state": state,
            "step": np.full(len(alive), len(steps)),
            **{name: values[alive] for name, values in obs.items()},
            **dict(zip(choices, np.unravel_index(chosen, tuple(choices.values())), strict=True)),
            "propensity": probabilities[np.arange(len(alive)), chosen],
            "reward": reward[alive],
            "terminated": terminated[alive],
        }
        steps.append(pl.DataFrame(columns))
        obs, alive = next_obs, alive[~(terminated | truncated)[alive]]
    return pl.concat(steps).sort("episode", "step")


def returns(env: ProcessEnv, policy: "Policy", discount: float, seed: int) -> NDArray:
    """The return of one episode in each environment, played through the deployed `act`.

    It is NaN if the process cuts the episode before the policy's horizon.
    """
    obs, _ = env.reset(seed=seed)
    choices = env.process.actions
    state = policy.start(env.num_envs, seed=seed)
    alive, total = np.arange(env.num_envs), np.zeros(env.num_envs)
    for step in range(env.process.max_steps):
        advice, state = policy.act({name: values[alive] for name, values in obs.items()}, state)
        parts = [advice[name].astype(int) for name in choices]
        action = np.zeros(env.num_envs, dtype=int)
        action[alive] = np.ravel_multi_index(parts, tuple(choices.values()))
        obs, reward, terminated, _, _ = env.step(action)
        total[alive] += discount**step * reward[alive]
        going = ~terminated[alive]
        if not going.any() or step + 1 == policy.schema.horizon:
            return total
        alive, state = alive[going], state.keep(going)
    total[alive] = np.nan
    return total
