"""True processes as batched Gymnasium environments whose observations are named columns."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from worldmodel.processes.tabular import TabularProcess

Columns = dict[str, NDArray]
PREDICTABLE = 0.95


class ColumnEnv(VectorEnv):
    """`num_envs` episodes side by side. An action is the joint index of the `actions` columns.

    One that finishes starts again on the next step or, without `restart`, stands still.
    """

    def __init__(
        self,
        columns: dict[str, spaces.Space],
        actions: dict[str, int],
        max_steps: int,
        num_envs: int,
        restart: bool,
    ) -> None:
        self.columns, self.actions, self.max_steps = list(columns), actions, max_steps
        self.num_envs, self.restart = num_envs, restart
        self.n_actions = math.prod(actions.values())
        mode = AutoresetMode.NEXT_STEP if restart else AutoresetMode.DISABLED
        self.metadata = {"autoreset_mode": mode}
        self.single_observation_space = spaces.Dict(list(columns.items()))
        self.single_action_space = spaces.Discrete(self.n_actions)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.steps = np.zeros(num_envs, dtype=int)
        self.finished = np.ones(num_envs, dtype=bool)

    def _begin(self, fresh: NDArray) -> None:
        """Start an episode wherever the mask is true."""
        raise NotImplementedError

    def _advance(self, actions: NDArray, running: NDArray) -> tuple[NDArray, NDArray]:
        """The reward, and whether it ended, of each episode. Only the `running` ones count."""
        raise NotImplementedError

    def _observe(self) -> Columns:
        raise NotImplementedError

    def _cut(self) -> NDArray:
        return self.steps >= self.max_steps

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Columns, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps[:], self.finished = 0, np.zeros(self.num_envs, dtype=bool)
        self._begin(~self.finished)
        return self._observe(), {}

    def step(self, actions: NDArray) -> tuple[Columns, NDArray, NDArray, NDArray, dict[str, Any]]:
        actions, running = np.asarray(actions), ~self.finished
        if not self.action_space.contains(actions):
            raise ValueError(f"Expected {self.num_envs} actions from 0 to {self.n_actions - 1}")
        reward, ended = self._advance(actions, running)
        self.steps = (self.steps + 1) * running
        if self.restart:
            self._begin(self.finished)
        terminated, truncated = running & ended, running & ~ended & self._cut()
        self.finished = terminated | truncated | (self.finished & (not self.restart))
        return self._observe(), reward * running, terminated, truncated, {}


def distractor_names(n: int) -> list[str]:
    return [f"distractor_{i}" for i in range(n)]


def _space(values: NDArray) -> spaces.Space:
    if np.issubdtype(values.dtype, np.integer):
        return spaces.Discrete(int(values.max()) + 1)
    return spaces.Box(values.min(), values.max(), shape=(), dtype=np.float64)


class TabularEnv(ColumnEnv):
    """Its `distractors` are standard normal columns that nothing affects and that affect nothing.

    Each is mostly the last value of the one before it, so predicting them takes capacity.
    """

    def __init__(self, process: TabularProcess, num_envs: int, distractors: int = 0) -> None:
        self.names, self.noise = distractor_names(distractors), np.zeros((distractors, num_envs))
        columns = {name: _space(values) for name, values in process.observations.items()}
        columns |= dict.fromkeys(self.names, spaces.Box(-np.inf, np.inf, (), np.float64))
        super().__init__(columns, process.actions, process.max_steps, num_envs, restart=True)
        self.process, self.state = process, np.zeros(num_envs, dtype=int)

    def _begin(self, fresh: NDArray) -> None:
        start = self.process.start
        self.state[fresh] = self.np_random.choice(len(start), fresh.sum(), p=start)
        self.noise[:, fresh] = self.np_random.normal(size=(len(self.noise), fresh.sum()))

    def _advance(self, actions: NDArray, running: NDArray) -> tuple[NDArray, NDArray]:
        pair = self.state * self.n_actions + actions
        self.state = self.process.transitions.sample(pair, self.np_random)
        passed_on = PREDICTABLE * np.roll(self.noise, 1, axis=0)
        self.noise = self.np_random.normal(passed_on, (1 - PREDICTABLE**2) ** 0.5)
        return self.process.reward[self.state], self.process.terminal[self.state]

    def _observe(self) -> Columns:
        own = {name: values[self.state] for name, values in self.process.observations.items()}
        return own | dict(zip(self.names, self.noise.copy(), strict=True))
