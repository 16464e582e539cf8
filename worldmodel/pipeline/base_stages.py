"""What the stages share. Each reads the earlier ones from disk, so `run` equals the commands."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from controllers.audit import Demands
from worldmodel import __version__, storage
from worldmodel.logs.reading import Logs
from worldmodel.logs.summary import cohort
from worldmodel.pipeline.config import Config
from worldmodel.pipeline.fitting import Fitting
from worldmodel.pipeline.folder import RunFolder

LIMITS = ("max_epochs", "max_steps")
Examined = tuple[dict[str, Any], Callable[[dict[str, Any]], str]]
"""Results, and what draws the report once they are complete."""


@dataclass
class BaseStages:
    """Each method writes its stage's outputs under `scratch`."""

    config: Config
    logs: Logs
    fittings: dict[str, Fitting]
    """Each is let go once used, with the beliefs that it holds."""
    folder: Path
    resolved: dict[str, Any]
    """The config's sections, with those of finished stages as they were run."""
    given: Tensor | None
    """[N, A] The user's own policy, to judge in place of a learned one."""

    @property
    def demands(self) -> Demands:
        return Demands(self.config.constraints, self.resolved["guard"].get("chance"))

    def _again(self, stage: str) -> Fitting:
        """An earlier stage as it was run. A folder gives its trainer nothing but limits."""
        section = self.resolved[stage]
        limits = {key: value for key, value in section["trainer"].items() if key in LIMITS}
        own = self.resolved["finetune"]["trainer"]
        shown = {key: own[key] for key in ("enable_progress_bar", "logger") if key in own}
        section = section | {"trainer": limits | shown}
        source, is_continuous = self.config.source, self.config.data.is_continuous
        return Fitting(stage, section, source, self.folder, f"finetune/{stage}", is_continuous)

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
        results["cohort"] = cohort(self.logs)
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
        (scratch / "report.html").write_text(draw(results), encoding="utf-8")
        storage.write_json(scratch / "results.json", results)
