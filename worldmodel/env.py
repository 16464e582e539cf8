"""The learned simulator as Gymnasium environments, for any agent."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from worldmodel.continuous.env import ContinuousVectorEnv
from worldmodel.draws import sample
from worldmodel.dynamics.model import WorldModel
from worldmodel.errors import InputError
from worldmodel.logs.features import CLIP
from worldmodel.networks import pick
from worldmodel.products import products
from worldmodel.simulator import Simulator
from worldmodel.tuples import put

Info = dict[str, Any]
MANY = 128


class SimulatorVectorEnv(VectorEnv):
    """`num_envs` imagined episodes in one batch. One that finishes starts again on the next step.

    An observation is what the encoder reads: each column's latest value, as a z-score or one-hot,
    then which of the columns that can be missing are fresh. An action is the joint index.
    """

    def __init__(self, model: WorldModel, num_envs: int) -> None:
        if not model.starts.share.any():
            raise InputError("This model has not learned how episodes start. Run fit-model again.")
        if num_envs < 1:
            raise InputError("A vector environment needs 1 or more episodes.")
        self.model, self.simulator, self.num_envs = model, Simulator(model), num_envs
        self.max_steps = model.schema.horizon or int(model.encoder.longest)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        shape = (model.encoder.layout.n_inputs,)
        self.single_observation_space = spaces.Box(-CLIP, CLIP, shape, np.float32)
        self.single_action_space = spaces.Discrete(model.schema.n_actions)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._generator = torch.Generator()

    @torch.no_grad()
    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[NDArray, Info]:
        super().reset(seed=seed)
        self._generator.manual_seed(int(self.np_random.integers(2**63)))
        self._state = self.simulator.start(self.num_envs, self._generator)
        self._finished = torch.zeros(self.num_envs, dtype=torch.bool)
        return self._observe()

    @torch.no_grad()
    def step(self, actions: NDArray) -> tuple[NDArray, NDArray, NDArray, NDArray, Info]:
        if not self.action_space.contains(actions := np.asarray(actions)):
            last = self.model.schema.n_actions - 1
            raise ValueError(f"Expected {self.num_envs} actions from 0 to {last}")
        action, generator, running = torch.tensor(actions).long(), self._generator, ~self._finished
        if not (allowed := pick(self.model.lawful(self._state), action)).all():
            at = self.model.situation(self._state)
            usual = sample(at.within_rules(at.practice), generator)
            action = torch.where(allowed, action, usual)
        with products(repeated=self.num_envs >= MANY):
            step = self.simulator.imagine(self._state, action, generator=generator)
        terminated = running & (torch.rand(self.num_envs, generator=generator) < step.end)
        self._state = step.state
        self._restart()
        truncated = ~terminated & (self._state.step >= self.max_steps)
        self._finished = terminated | truncated
        reward = pick(step.rewards, terminated.long()).double() * running
        obs, info = self._observe()
        return (
            obs,
            reward.numpy(),
            terminated.numpy(),
            truncated.numpy(),
            info | {"taken": action.numpy()},
        )

    @torch.no_grad()
    def restart_finished(self) -> NDArray:
        """Start finished episodes again now, not on the next step. Returns the observations."""
        self._restart()
        return self._observe()[0]

    def _restart(self) -> None:
        if len(fresh := self._finished.nonzero()[:, 0]):
            self._state = put(self._state, fresh, self.simulator.start(len(fresh), self._generator))
            self._finished = torch.zeros_like(self._finished)

    def action_masks(self) -> NDArray:
        """[num_envs, A] True where an action is allowed. Any other is replaced by practice's."""
        return self.model.lawful(self._state).numpy()

    def columns(self) -> dict[str, NDArray]:
        """The current rows in the user's units, as `policy.act` takes them."""
        encoder = self.model.encoder
        return self.model.schema.decode(encoder.layout.collapse(encoder.row(self._state)))

    def _observe(self) -> tuple[NDArray, Info]:
        encoder = self.model.encoder
        obs = encoder.layout.inputs(encoder.row(self._state)).clamp(-CLIP, CLIP).numpy()
        return obs, {"action_mask": self.action_masks().astype(np.int8)}


Batched = SimulatorVectorEnv | ContinuousVectorEnv


class SimulatorEnv(gymnasium.Env):
    """One imagined episode at a time."""

    def __init__(self, batch: Batched) -> None:
        self._batch = batch
        self.observation_space = self._batch.single_observation_space
        self.action_space = self._batch.single_action_space

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[NDArray, Info]:
        super().reset(seed=seed)
        obs, info = self._batch.reset(seed=int(self.np_random.integers(2**63)))
        return obs[0], {key: value[0] for key, value in info.items()}

    def step(self, action: Any) -> tuple[NDArray, float, bool, bool, Info]:
        actions = np.reshape(action, self._batch.action_space.shape or ())
        obs, reward, terminated, truncated, info = self._batch.step(actions)
        own = {key: value[0] for key, value in info.items()}
        return obs[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), own

    def action_masks(self) -> NDArray:
        """[A] True where an action is allowed. Any other is replaced by practice's."""
        if not isinstance(self._batch, SimulatorVectorEnv):
            raise InputError("Continuous actions have no mask. A forbidden one is corrected.")
        return self._batch.action_masks()[0]

    def columns(self) -> dict[str, NDArray]:
        """The current row in the user's units, as `policy.act` takes it."""
        return self._batch.columns()
