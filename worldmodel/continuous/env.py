"""The learned simulator of a continuous process as a Gymnasium vector environment."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from worldmodel.continuous.model import FARTHEST, STARTS
from worldmodel.continuous.pilot import Pilot
from worldmodel.dynamics.layout import Row
from worldmodel.errors import InputError
from worldmodel.tuples import combine, put, take

Info = dict[str, Any]


class ContinuousVectorEnv(VectorEnv):
    """An observation is each column's latest value, as a z-score or one-hot.

    An action is a `Box`: each lever from -1 at its low bound to 1 at its high one, then a score
    for each choice of every other column, of which the highest is taken. Each step is by a member
    drawn at random. An episode that finishes starts again on the next step.
    """

    def __init__(self, pilot: Pilot, num_envs: int) -> None:
        if num_envs < 1:
            raise InputError("A vector environment needs 1 or more episodes.")
        self.pilot, self.model, self.num_envs = pilot, pilot.model, num_envs
        self.metadata, memory = {"autoreset_mode": AutoresetMode.NEXT_STEP}, pilot.model.memory
        self.single_observation_space = spaces.Box(-FARTHEST, FARTHEST, (memory.layout.n_slots,))
        self.single_action_space = spaces.Box(-1, 1, (memory.n_controls,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._generator = torch.Generator()

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[NDArray, Info]:
        super().reset(seed=seed)
        self._generator.manual_seed(int(self.np_random.integers(2**63)))
        self._history = self.model.memory.initial(self.num_envs)
        self._steps = torch.zeros(self.num_envs, dtype=torch.long)
        self._finished = torch.ones(self.num_envs, dtype=torch.bool)
        return self.restart_finished(), {}

    @torch.no_grad()
    def step(self, actions: NDArray) -> tuple[NDArray, NDArray, NDArray, NDArray, Info]:
        wanted = torch.tensor(np.asarray(actions)).float()
        if wanted.shape != self.action_space.shape or not wanted.isfinite().all():
            raise ValueError(f"Expected finite actions of shape {self.action_space.shape}")
        (pilot, model, history), n = (self.pilot, self.model, self._history), self.num_envs
        low, high, _ = pilot.actor.limits
        wanted[:, : len(low)] = low + (wanted[:, : len(low)] + 1) / 2 * (high - low)
        follows, members, generator = history.step > 0, model.sizes.members, self._generator
        control, raw = (
            pilot.actor.limited(wanted, history, follows),
            pilot.imagined(history, follows),
        )
        if pilot.has_rules:
            control = pilot.lawful(control, history, follows, raw)

        copies = take(history, torch.arange(n).repeat(members))
        held = model.memory.inputs(copies.given, copies.given[..., 0])
        replay = copies._replace(given=held, age=torch.zeros_like(copies.age))
        luck = torch.randn(members * n, len(model.numbers), generator=generator)
        step = model.imagine(copies, control.repeat(members, 1), replay, luck, generator)
        step = take(step, torch.randint(members, (n,), generator=generator) * n + torch.arange(n))
        sources = history.latest, step.following, control, history.controls[..., 0]
        reward, end = model.payoff(step.guessed, *sources)

        running, self._history, self._steps = ~self._finished, step.history, self._steps + 1
        terminated = running & (torch.rand(n, generator=generator) < end)
        obs = self.restart_finished()
        truncated = ~terminated & (self._steps >= model.sizes.reach.longest)
        self._finished = terminated | truncated
        info = {"taken": pilot.values(control[:, None], raw)[:, 0].numpy()}
        return obs, (reward * running).double().numpy(), terminated.numpy(), truncated.numpy(), info

    def restart_finished(self) -> NDArray:
        """Start finished episodes again now, not on the next step. Returns the observations."""
        fresh = self._finished.nonzero()[:, 0]
        drawn = torch.randint(STARTS, fresh.shape, generator=self._generator)
        self._history = put(self._history, fresh, combine(lambda p: p[drawn], self.model.starts))
        self._steps, self._finished = self._steps * ~self._finished, self._finished & False
        return self._history.latest.clamp(-FARTHEST, FARTHEST).numpy()

    def columns(self) -> dict[str, NDArray]:
        """The current rows in the user's units, as `policy.act` takes them."""
        layout = self.model.memory.layout
        row = Row(self._history.latest, torch.ones(self.num_envs, layout.n_columns))
        return self.model.schema.decode(layout.collapse(row))
