"""Simulators with known truth. They write logs and score policies; nothing trains on them."""

from os import PathLike
from pathlib import Path

from worldmodel.processes.config import DRIVEN, Annotator, ProcessConfig
from worldmodel.processes.driven import DrivenEnv
from worldmodel.processes.env import ColumnEnv
from worldmodel.processes.gymic import GymicEnv

__all__ = ["Annotator", "ProcessConfig", "make"]


def make(
    name: str, num_envs: int, path: str | PathLike[str] = "gym-sepsis"
) -> ColumnEnv | DrivenEnv:
    """A built-in process as a Gymnasium vector environment. `path` is GYMIC's checkout."""
    if name == "gymic":
        return GymicEnv(Path(path), num_envs)
    process = ProcessConfig.model_validate({"name": name})
    return DrivenEnv(process.driven, num_envs) if name in DRIVEN else process.make(num_envs)
