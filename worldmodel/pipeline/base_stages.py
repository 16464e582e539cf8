"""What the stages share. Each reads the earlier ones from disk, so `run` equals the commands."""

import gc
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from controllers.audit import Demands
from worldmodel import __version__, storage
from worldmodel.devices import CPU, on, own_luck
from worldmodel.errors import InputError
from worldmodel.logs.reading import Logs
from worldmodel.logs.summary import cohort
from worldmodel.pipeline import hardware
from worldmodel.pipeline.config import Config
from worldmodel.pipeline.fitting import Fitting
from worldmodel.pipeline.folder import RunFolder
from worldmodel.products import products

LIMITS = ("max_epochs", "max_steps")
MANY_ROWS = 50_000
Planner = TypeVar("Planner")
Examined = tuple[dict[str, Any], Callable[[dict[str, Any]], str]]
"""Results, and what draws the report once they are complete."""


@dataclass
class BaseStages:
    """Each method writes its stage's outputs under `scratch`."""

    config: Config
    read: Logs
    fittings: dict[str, Fitting]
    """Each is let go once used, with the beliefs that it holds."""
    folder: Path
    resolved: dict[str, Any]
    """The config's sections, with those of finished stages as they were run."""
    given: Tensor | None
    """[N, A] The user's own policy, to judge in place of a learned one."""

    def __post_init__(self) -> None:
        self.places = {stage: fitting.device for stage, fitting in self.fittings.items()}
        model = self.fittings["model"]
        self.places["evaluate"] = model.device
        self.alone = hardware.alone(model.trainer, model.runs_on)
        """Where `evaluate` runs."""

    def run(self, stage: str, seed: int, scratch: Path) -> None:
        device, is_discrete = self.places[stage], not self.config.data.is_continuous
        with on(device), own_luck(device), products(repeated=is_discrete):
            torch.manual_seed(seed)
            self.logs = self.read.placed()
            getattr(self, stage)(scratch)
        if self.read.episodes.n_rows > MANY_ROWS:
            gc.collect()  # A module and its trainer hold each other, and with them the beliefs.

    @property
    def demands(self) -> Demands:
        return Demands(self.config.constraints, self.resolved["guard"].get("chance"))

    def _again(self, stage: str, beside: Fitting) -> Fitting:
        """An earlier stage as it was run, but on this one's devices. A folder sets only limits."""
        section = self.resolved[stage]
        limits = {key: value for key, value in section["trainer"].items() if key in LIMITS}
        own = self.resolved["finetune"]["trainer"]
        shown = {key: own[key] for key in ("enable_progress_bar", "logger") if key in own}
        section = section | {"trainer": limits | shown}
        source, is_continuous = self.config.source, self.config.data.is_continuous
        name = f"finetune/{stage}"
        return Fitting(stage, section, source, self.folder, name, is_continuous, beside.runs_on)

    def _planning(self, kind: type[Planner], beside: Fitting) -> Planner:
        """An untrained controller like the folder's, which must be of this kind."""
        if not isinstance(controller := self._again("controller", beside).module, kind):
            raise InputError(
                f"{type(controller).__name__} does not plan in the world model, so fine-tuning "
                "the model would not change it. Run evaluate next."
            )
        return controller

    def _undo_tuning(self, folder: Path) -> None:
        for stage in ("model", "controller"):
            shutil.copytree(self.folder / stage, folder, dirs_exist_ok=True)

    def examine(self) -> Examined:
        raise NotImplementedError

    def evaluate(self, scratch: Path) -> None:
        config, data, reads = (
            self.config,
            self.config.data,
            RunFolder(self.folder).count_test_read(),
        )
        results, draw = self.examine()
        results["test"]["reads"] = reads
        results["rules"] = {name: rule.forbidden for name, rule in config.rules.items()}
        results["method"] = {
            "version": __version__,
            "seed": config.seed,
            "columns": list(data.roles),
            "actions": list(data.actions),
            **data.model_dump(include={"timing", "reward", "outcome"}),
            "allowed_leaks": data.allow_leaks,
            "controller": self.resolved["controller"]["class_path"].rpartition(".")[2],
            "resamples": config.evaluate.resamples,
        }
        with on(CPU):
            results["cohort"] = cohort(self.read)
            (scratch / "report.html").write_text(draw(results), encoding="utf-8")
        storage.write_json(scratch / "results.json", results)
