"""What every opened run folder offers, whatever its kind of action."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from worldmodel.errors import InputError
from worldmodel.storage import read_json

if TYPE_CHECKING:
    from worldmodel.env import Batched, SimulatorEnv
    from worldmodel.sb3 import SimulatorVecEnv


@dataclass(frozen=True)
class BaseRun:
    """A run folder, as its last finished stage left it."""

    path: Path
    stage: str
    """`model`, `controller` or `finetune`."""
    results: dict[str, Any] | None
    """The contents of `results.json`, once the run is evaluated."""

    @property
    def tuning(self) -> dict[str, Any] | None:
        """What the validation logs said of fine-tuning, if it has run."""
        if self.stage != "finetune":
            return None
        outcome = read_json(self.path / self.stage / "outcome.json")
        return {key: value for key, value in outcome.items() if key != "format"}

    @property
    def limits(self) -> dict[str, Any]:
        """What training found about each constraint, in the model."""
        path = self.path / self.stage / "guard.json"
        return read_json(path)["limits"] if path.exists() else {}

    def _require_controller(self) -> None:
        if self.stage == "model":
            raise InputError(f"{self.path}: no controller is trained yet. Run fit-controller.")

    def vector_env(self, num_envs: int) -> "Batched":
        """The learned simulator, with many episodes in one batch."""
        raise NotImplementedError

    def env(self) -> "SimulatorEnv":
        """The same for one episode, for any Gymnasium agent."""
        from worldmodel.env import SimulatorEnv

        return SimulatorEnv(self.vector_env(1))

    def sb3_env(self, num_envs: int) -> "SimulatorVecEnv":
        """A batch as a Stable-Baselines3 `VecEnv`."""
        from worldmodel.sb3 import SimulatorVecEnv

        return SimulatorVecEnv(self.vector_env(num_envs))
