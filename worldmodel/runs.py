"""What every opened run folder offers, whatever its kind of action."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl
from ruamel.yaml import YAML

from worldmodel.advice import recommend
from worldmodel.continuous.policy import ContinuousPolicy
from worldmodel.errors import InputError
from worldmodel.logs.cells import to_series
from worldmodel.logs.config import DataConfig
from worldmodel.logs.histories import Histories
from worldmodel.logs.schema import Schema
from worldmodel.logs.sheets import plain
from worldmodel.logs.table import FILE
from worldmodel.policy import Policy
from worldmodel.storage import read_json, reading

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

    @property
    def policy(self) -> Policy | ContinuousPolicy:
        raise NotImplementedError

    def _histories(
        self, table: Any, schema: Schema, one: bool = False
    ) -> tuple[Histories, DataConfig]:
        """From a path or a frame. If it is `one` episode, it needs no id and no time."""
        with reading(self.path / "config.yaml"):
            config = YAML(typ="safe", pure=True).load((self.path / "config.yaml").read_bytes())
            data = DataConfig(**config["data"])
        if isinstance(table, str | PathLike):
            data, table = data.model_copy(update={"path": str(table)}), None
        elif isinstance(table, Mapping):
            table = pl.DataFrame([to_series(name, values) for name, values in table.items()])
        if one and table is not None:
            has = {plain(str(name)) for name in table.columns}
            changes: dict[str, Any] = {}
            if data.episode is not None and plain(data.episode) not in has:
                changes["episode"] = FILE
            if data.time and plain(data.time) not in has and not data.events:
                changes["time"] = None
            data = data.model_copy(update=changes)
        logs = Histories.read(data, schema, table)
        if one and len(logs.episodes) > 1 and not schema.series:
            raise InputError(f"what_if takes one episode's history, not {len(logs.episodes):,}.")
        return logs, data

    def recommend(self, table: Any, seed: int = 0) -> pl.DataFrame:
        """For each row of a file or frame: the action to take having seen it, its probability,
        and whether the logs support it. The table's own actions are the history."""
        policy = self.policy
        return recommend(policy, *self._histories(table, policy.schema), seed)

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
