"""The stages. Each reads the earlier ones from disk, so `run` equals the four commands."""

import logging
import shutil
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

from torch import Tensor

from controllers import BaseController, Controller
from controllers.audit import Demands
from controllers.tuning.relevance import relevant_columns
from controllers.validation import Earlier
from worldmodel import saved
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.diagnostics import diagnose
from worldmodel.dynamics.finishing import finish
from worldmodel.dynamics.model import WorldModel
from worldmodel.errors import InputError
from worldmodel.guardian import Guard
from worldmodel.logs.reading import Logs
from worldmodel.pipeline.board import log_diagnostics
from worldmodel.pipeline.config import Config
from worldmodel.pipeline.examination import examine, fit_guard, fit_model, notes_of
from worldmodel.pipeline.fitting import Fitting
from worldmodel.pipeline.folder import RunFolder

log = logging.getLogger(__name__)
LIMITS = ("max_epochs", "max_steps")
NEWER_PARTS = ("noise.", "rule.price")
"""A planner of an earlier release may lack these, and then starts fresh ones."""


@dataclass
class Stages:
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

    def beliefs(self, model: WorldModel, split: str) -> Beliefs:
        return Beliefs.of(model, self.logs.split(split), self.config.discount)

    def _fit_model(self, fitting: Fitting) -> tuple[WorldModel, Beliefs]:
        model = fit_model(fitting, self.logs, self.logs.splits)
        finish(model, train := self.beliefs(model, "train"))
        return model, train

    def model(self, scratch: Path) -> None:
        model, train = self._fit_model(fitting := self.fittings.pop("model"))
        found = diagnose(model, train.episodes, self.beliefs(model, "validation"), origins=400)
        log_diagnostics(fitting.trainer, found)
        (scratch / "model").mkdir()
        saved.save_model(scratch / "model", model)

    def controller(self, scratch: Path) -> None:
        fitting, model = self.fittings.pop("controller"), saved.load_model(self.folder / "model")
        model.guard = fit_guard(self.config, self.logs)
        self._prepare(fitting.module, model)
        fitting.fit()
        _save_controller(scratch / "controller", fitting.module, model)

    def _prepare(self, controller: BaseController, model: WorldModel) -> None:
        controller.demands = Demands(self.config.constraints, self.resolved["guard"].get("chance"))
        controller.prepare(model, self.beliefs(model, "train"), self.beliefs(model, "validation"))

    def _again(self, stage: str) -> Fitting:
        """An earlier stage as it was run. A folder gives its trainer nothing but limits."""
        section = self.resolved[stage]
        limits = {key: value for key, value in section["trainer"].items() if key in LIMITS}
        own = self.resolved["finetune"]["trainer"]
        shown = {key: own[key] for key in ("enable_progress_bar", "logger") if key in own}
        section = section | {"trainer": limits | shown}
        return Fitting(stage, section, self.config.source, self.folder, f"finetune/{stage}")

    def _planner(self) -> Controller:
        """The trained controller, ready to go on training."""
        controller, run = (
            self._again("controller").module,
            saved.load_run(self.folder, "controller"),
        )
        if not isinstance(controller, Controller):
            raise InputError(
                f"{type(controller).__name__} does not plan in the world model, so fine-tuning "
                "the model would not change it. Run evaluate next."
            )
        self._prepare(controller, run.model)
        controller.lagrangian.findings = run.limits
        fresh = {n: t for n, t in controller.state_dict().items() if n.startswith(NEWER_PARTS)}
        saved.read_weights(self.folder / "controller" / "planner.safetensors", controller, fresh)
        return controller

    def _refitted(self, relevant: Tensor, guard: Guard) -> Controller:
        """A new controller, planned in a new model that is spent on these columns."""
        modelling, planning = self._again("model"), self._again("controller")
        modelling.module.relevant = relevant
        model, _ = self._fit_model(modelling)
        model.guard = guard
        self._prepare(planning.module, model.requires_grad_(False))
        planning.fit()
        return planning.module

    def finetune(self, scratch: Path) -> None:
        fitting, controller = self.fittings.pop("finetune"), self._planner()
        earlier = Earlier.of(controller.validation, *controller.read(controller.validation))
        focus = None
        if fitting.module.refit and (relevant := relevant_columns(controller)) is not None:
            focus = [f.name for f in compress(self.logs.schema.observed, relevant)]
            log.info("Fitting the model again, on the columns that matter: %s", ", ".join(focus))
            first = controller.lagrangian
            controller = self._refitted(relevant, first.audit.model.guard)
            controller.lagrangian.findings = first.findings
            # The first critic was just shown to be wrong, so the new one compares the two.
            earlier = Earlier(
                controller.validation, *controller.read(controller.validation), earlier.policy
            )
        fitting.module.prepare(controller, earlier, notes_of(self.config, self.logs, False))
        fitting.fit()
        folder, outcome = scratch / "finetune", fitting.module.outcome
        if outcome["kept"]:
            _save_controller(folder, controller, model := controller.imagination.simulator.model)
            saved.save_model(folder, model)
        else:
            for stage in ("model", "controller"):
                shutil.copytree(self.folder / stage, folder, dirs_exist_ok=True)
        saved.write_json(folder / "outcome.json", outcome | {"focus": focus})

    def evaluate(self, scratch: Path) -> None:
        reads = RunFolder(self.folder).count_test_read()
        results, page = examine(self.config, self.logs, self.given, self.folder, reads)
        (scratch / "report.html").write_text(page, encoding="utf-8")
        saved.write_json(scratch / "results.json", results)


def _save_controller(folder: Path, controller: BaseController, model: WorldModel) -> None:
    folder.mkdir()
    saved.save_guard(folder, model.guard, controller.lagrangian.findings)
    saved.write_weights(folder / "rule.safetensors", controller.rule)
    saved.write_weights(folder / "planner.safetensors", controller)
