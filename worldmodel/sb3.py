"""The batched simulator for Stable-Baselines3, which does not take Gymnasium's vector API."""

from typing import Any

from numpy.typing import NDArray
from stable_baselines3.common.vec_env import VecEnv

from worldmodel.env import Batched


class SimulatorVecEnv(VecEnv):
    """An episode that finishes starts again within the same step."""

    def __init__(self, envs: Batched) -> None:
        self.envs = envs
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> NDArray:
        obs, _ = self.envs.reset(seed=self._seeds[0])
        self._reset_seeds()
        return obs

    def step_async(self, actions: NDArray) -> None:
        self.actions = actions

    def step_wait(self) -> tuple[NDArray, NDArray, NDArray, list[dict[str, Any]]]:
        obs, reward, terminated, truncated, _ = self.envs.step(self.actions)
        infos = [
            {"terminal_observation": last, "TimeLimit.truncated": cut} if ended or cut else {}
            for last, ended, cut in zip(obs, terminated, truncated, strict=True)
        ]
        return self.envs.restart_finished(), reward, terminated | truncated, infos

    def close(self) -> None:
        self.envs.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.envs, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self.envs, attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any
    ) -> list[Any]:
        """For a method that gives a row for each episode, such as `action_masks`."""
        rows = getattr(self.envs, method_name)(*args, **kwargs)
        return [rows[i] for i in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
