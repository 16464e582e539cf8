"""True processes with one continuous action. They are written in torch, so that an optimiser can
find the best moves from their own equations."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray
from torch import Tensor

Signals = dict[str, Tensor]
Drive = Callable[[Signals, int], Tensor]
"""From what is seen of n runs, and the step, to their actions [n]."""


class Driven:
    """n runs side by side, from their first step. All their luck is fixed by the seed."""

    action: str
    low: float
    high: float
    steps: int

    def see(self) -> Signals:
        raise NotImplementedError

    def advance(self, action: Tensor) -> Signals:
        """Take a step. Returns its `reward`, and any other true figures that score a policy."""
        raise NotImplementedError

    def at_effort(self, effort: Tensor) -> Tensor:
        """The action for an effort from 0 to 1, none of whose range is lost to saturation."""
        return self.low + (self.high - self.low) * effort

    def play(self, drive: Drive) -> Signals:
        """[n, steps] each: what was seen, what was done, and what it earned."""
        rows = []
        for step in range(self.steps):
            action = drive(seen := self.see(), step).clamp(self.low, self.high)
            rows.append(seen | {self.action: action} | self.advance(action))
        return {name: torch.stack([row[name] for row in rows], 1) for name in rows[0]}

    def logged(self, drive: Drive) -> pl.DataFrame:
        """One row for each run and step, timed as observe_then_act."""
        names, played = [*self.see(), self.action], self.play(drive)
        episode, step = np.indices(played["reward"].shape).reshape(2, -1)
        columns = {name: played[name].flatten().numpy() for name in names}
        return pl.DataFrame({"episode": episode, "step": step} | columns)


class DrivenEnv(VectorEnv):
    """A driven process as a Gymnasium environment. Its runs are cut, and start again, together."""

    def __init__(self, start: Callable[[int, int], Driven], num_envs: int) -> None:
        self.start, self.num_envs, self.runs = start, num_envs, start(num_envs, 0)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        number = spaces.Box(-np.inf, np.inf, (), np.float64)
        self.single_observation_space = spaces.Dict([(name, number) for name in self.runs.see()])
        self.single_action_space = spaces.Box(self.runs.low, self.runs.high, (), np.float64)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, NDArray], dict[str, Any]]:
        super().reset(seed=seed)
        self.runs, self.done = self.start(self.num_envs, int(self.np_random.integers(2**31))), 0
        return self._seen(), {}

    def step(self, actions: NDArray) -> tuple[Any, NDArray, NDArray, NDArray, dict[str, Any]]:
        never = np.zeros(self.num_envs, dtype=bool)
        if self.done == self.runs.steps:
            return self.reset()[0], np.zeros(self.num_envs), never, never, {}
        action = torch.tensor(actions).double().clamp(self.runs.low, self.runs.high)
        reward, self.done = self.runs.advance(action)["reward"].numpy(), self.done + 1
        return self._seen(), reward, never, never | (self.done == self.runs.steps), {}

    def _seen(self) -> dict[str, NDArray]:
        return {name: values.numpy() for name, values in self.runs.see().items()}
