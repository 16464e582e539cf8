"""Run a policy in a true process: to write its logs, or to score it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from numpy.typing import NDArray

from worldmodel.processes.env import ColumnEnv, Columns, TabularEnv
from worldmodel.processes.tabular import draw

if TYPE_CHECKING:
    from worldmodel.policy import Policy

Practice = Callable[[Columns, NDArray], tuple[NDArray, Columns]]
"""From the running episodes' observations and indices to probabilities [B, A], and any further
columns to log."""


def log_episodes(env: ColumnEnv, practice: Practice, seed: int) -> pl.DataFrame:
    """One episode from each environment, timed as observe_then_act."""
    obs, _ = env.reset(seed=seed)
    alive, steps = np.arange(env.num_envs), list[pl.DataFrame]()
    while len(alive):
        seen = {name: values[alive] for name, values in obs.items()}
        probabilities, extra = practice(seen, alive)
        action = np.zeros(env.num_envs, dtype=int)
        action[alive] = chosen = draw(probabilities, env.np_random)
        obs, reward, terminated, truncated, _ = env.step(action)
        parts = np.unravel_index(chosen, tuple(env.actions.values()))
        columns = {
            "episode": alive,
            "step": np.full(len(alive), len(steps)),
            **seen,
            **dict(zip(env.actions, parts, strict=True)),
            "propensity": probabilities[np.arange(len(alive)), chosen],
            "reward": reward[alive],
            "terminated": terminated[alive],
        }
        steps.append(pl.DataFrame(columns | extra))
        alive = alive[~(terminated | truncated)[alive]]
    return pl.concat(steps).sort("episode", "step")


def following(policy: "Policy", env: ColumnEnv, seed: int) -> Practice:
    """The deployed `act`, as a practice whose episodes can be logged once."""
    state, running = policy.start(env.num_envs, seed=seed), np.arange(env.num_envs)

    def choose(seen: Columns, alive: NDArray) -> tuple[NDArray, Columns]:
        nonlocal state, running
        advice, state = policy.act(seen, state.keep(np.isin(running, alive)))
        running = alive
        return np.eye(env.n_actions)[_joint(advice, env)], {}

    return choose


def _joint(advice: Columns, env: ColumnEnv) -> NDArray:
    parts = [advice[name].astype(int) for name in env.actions]
    return np.asarray(np.ravel_multi_index(parts, tuple(env.actions.values())))


def returns(env: ColumnEnv, policy: "Policy", discount: float, seed: int) -> NDArray:
    """The return of one episode in each environment, played through the deployed `act`.

    It is NaN if the process cuts the episode before the policy's horizon. A tabular process
    gives the optimal value less each step's regret, which has the same mean and far less noise.
    """
    obs, _ = env.reset(seed=seed)
    state = policy.start(env.num_envs, seed=seed)
    alive, total = np.arange(env.num_envs), np.zeros(env.num_envs)
    if isinstance(env, TabularEnv):
        best = env.process.action_values(None, discount)[-(policy.schema.horizon or 0) :]
        total += best[0, env.state].max(1)
    for step in range(env.max_steps):
        advice, state = policy.act({name: values[alive] for name, values in obs.items()}, state)
        action = np.zeros(env.num_envs, dtype=int)
        action[alive] = _joint(advice, env)
        q = best[step, env.state[alive]] if isinstance(env, TabularEnv) else None
        obs, reward, terminated, truncated, _ = env.step(action)
        earned = reward[alive] if q is None else q[np.arange(len(q)), action[alive]] - q.max(1)
        total[alive] += discount**step * earned
        if step + 1 == policy.schema.horizon:
            break
        total[alive[truncated[alive]]] = np.nan
        if not (going := ~(terminated | truncated)[alive]).any():
            break
        alive, state = alive[going], state.keep(going)
    return total
