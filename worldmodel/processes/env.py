"""A tabular process as a batched Gymnasium environment."""

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from worldmodel.processes.tabular import TabularProcess

Columns = dict[str, NDArray]


def _space(values: NDArray) -> spaces.Space:
    if np.issubdtype(values.dtype, np.integer):
        return spaces.Discrete(int(values.max()) + 1)
    return spaces.Box(values.min(), values.max(), shape=(), dtype=np.float64)


class ProcessEnv(VectorEnv):
    """`num_envs` episodes side by side. One that finishes starts again on the next step.

    An observation maps each visible column to its values. An action is the joint index.
    """

    def __init__(self, process: TabularProcess, num_envs: int) -> None:
        self.process = process
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = spaces.Dict(
            [(name, _space(values)) for name, values in process.observations.items()]
        )
        self.single_action_space = spaces.Discrete(process.n_actions)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.state = np.zeros(num_envs, dtype=int)
        self._steps = np.zeros(num_envs, dtype=int)
        self._finished = np.ones(num_envs, dtype=bool)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Columns, dict[str, Any]]:
        super().reset(seed=seed)
        self._finished = np.ones(self.num_envs, dtype=bool)
        self._restart_finished()
        return self._observe(), {}

    def step(self, actions: NDArray) -> tuple[Columns, NDArray, NDArray, NDArray, dict[str, Any]]:
        process, actions = self.process, np.asarray(actions)
        if not self.action_space.contains(actions):
            raise ValueError(f"Expected {self.num_envs} actions from 0 to {process.n_actions - 1}")
        running = ~self._finished
        pair = self.state * process.n_actions + actions
        self.state = process.transitions.sample(pair, self.np_random)
        self._steps += 1
        self._restart_finished()
        terminated = process.terminal[self.state]
        truncated = ~terminated & (self._steps >= process.max_steps)
        self._finished = terminated | truncated
        return self._observe(), process.reward[self.state] * running, terminated, truncated, {}

    def _restart_finished(self) -> None:
        start, finished = self.process.start, self._finished
        self.state[finished] = self.np_random.choice(len(start), finished.sum(), p=start)
        self._steps[finished] = 0
        self._finished = np.zeros_like(finished)

    def _observe(self) -> Columns:
        return {name: values[self.state] for name, values in self.process.observations.items()}
