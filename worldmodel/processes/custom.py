"""A user's own Gymnasium environment, with its observations as named columns."""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from worldmodel.errors import InputError
from worldmodel.processes.env import ColumnEnv, Columns


def _cells(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each number in an observation, named by its key and then its position."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _cells(str(key) if name == "obs" else f"{name}_{key}", part)
    elif isinstance(value, tuple) or np.ndim(value):
        for i, part in enumerate(value):
            yield from _cells(f"{name}_{i}", part)
    else:
        yield name, float(value)


def _make(name: str, arguments: dict[str, Any]) -> gymnasium.Env:
    try:
        return gymnasium.make(name, **arguments)
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise InputError(f"process.env: cannot make {name!r}. {error}") from error


class CustomEnv(ColumnEnv):
    """Copies of one environment. A mask in `info["action_mask"]` becomes columns `allowed_i`."""

    def __init__(self, name: str, arguments: dict[str, Any], num_envs: int) -> None:
        self.envs = [_make(name, arguments) for _ in range(num_envs)]
        first = self.envs[0]
        if isinstance(space := first.action_space, spaces.Discrete):
            actions = {"action": int(space.n)}
        elif isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
            actions = {f"action_{i}": int(n) for i, n in enumerate(space.nvec)}
        else:
            raise InputError(f"{name}: its actions must be Discrete or MultiDiscrete, not {space}.")
        if not (first.spec and first.spec.max_episode_steps):
            raise InputError(f"{name} may never end. Give process.env_args.max_episode_steps.")
        self.lowest = space.start
        self.rows = [self._row(*first.reset(seed=0))] * num_envs
        if taken := set(self.rows[0]) & {*actions, "episode", "step", "propensity", "reward"}:
            raise InputError(f"{name}: the logs need the column {min(taken)!r}. Rename that key.")
        number = spaces.Box(-np.inf, np.inf, (), np.float64)
        columns: dict[str, spaces.Space] = dict.fromkeys(self.rows[0], number)
        super().__init__(columns, actions, first.spec.max_episode_steps, num_envs, restart=False)
        self.truncated = np.zeros(num_envs, dtype=bool)

    def _row(self, obs: Any, info: dict[str, Any]) -> dict[str, float]:
        return dict(_cells("obs", obs)) | dict(_cells("allowed", info.get("action_mask", ())))

    def _begin(self, fresh: NDArray) -> None:
        for i in np.flatnonzero(fresh):
            self.rows[i] = self._row(*self.envs[i].reset(seed=int(self.np_random.integers(2**32))))

    def _advance(self, actions: NDArray, running: NDArray) -> tuple[NDArray, NDArray]:
        reward, ended = np.zeros(self.num_envs), np.zeros(self.num_envs, dtype=bool)
        parts = np.stack(np.unravel_index(actions, tuple(self.actions.values())), axis=1)
        own = parts.reshape(-1, *np.shape(self.lowest)) + self.lowest
        for i in np.flatnonzero(running):
            obs, reward[i], ended[i], self.truncated[i], info = self.envs[i].step(own[i])
            self.rows[i] = self._row(obs, info)
        return reward, ended

    def _cut(self) -> NDArray:
        return self.truncated

    def _observe(self) -> Columns:
        return {
            name: np.array([row.get(name, np.nan) for row in self.rows]) for name in self.columns
        }

    def close_extras(self, **_: Any) -> None:
        for env in self.envs:
            env.close()
