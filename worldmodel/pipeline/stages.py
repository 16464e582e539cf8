"""The stages for episodes with discrete actions."""

import gc
import logging
from itertools import compress
from pathlib import Path

from torch import Tensor

from controllers import BaseController, Controller
from controllers.tuning.relevance import relevant_columns
from controllers.validation import Earlier
from worldmodel import saved, storage
from worldmodel.beliefs import Beliefs
from worldmodel.devices import CPU, moved, on
from worldmodel.dynamics.diagnostics import diagnose
from worldmodel.dynamics.finishing import finish
from worldmodel.dynamics.model import WorldModel
from worldmodel.guardian import Guard
from worldmodel.pipeline.base_stages import BaseStages, Examined
from worldmodel.pipeline.board import log_diagnostics
from worldmodel.pipeline.examination import examine
from worldmodel.pipeline.fitting import Fitting
from worldmodel.pipeline.parts import fit_guard, fit_model, notes_of

log = logging.getLogger(__name__)
NEWER_PARTS = ("noise.", "rule.price")
"""A planner of an earlier release may lack these, and then starts fresh ones."""


class Stages(BaseStages):
    def beliefs(self, model: WorldModel, split: str) -> Beliefs:
        return Beliefs.of(model, self.logs.split(split), self.config.discount)

    def _fit_model(self, fitting: Fitting) -> tuple[WorldModel, Beliefs]:
        if self.logs.is_sampled:
            fitting.module.archive = self.logs.episodes, self.logs.whole_splits.of("train")
        model = fit_model(fitting, self.logs, self.logs.splits)
        finish(model, train := self.beliefs(model, "train"))
        return model, train

    def model(self, scratch: Path) -> None:
        model, train = self._fit_model(fitting := self.fittings.pop("model"))
        found = diagnose(model, train.episodes, self.beliefs(model, "validation"), origins=400)
        with on(CPU):
            log_diagnostics(fitting.trainer, moved(found))
        (scratch / "model").mkdir()
        saved.save_model(scratch / "model", model)

    def controller(self, scratch: Path) -> None:
        fitting, model = self.fittings.pop("controller"), saved.load_model(self.folder / "model")
        model.guard = fit_guard(self.config, self.logs)
        self._prepare(fitting.module, model)
        fitting.fit()
        _save_controller(scratch / "controller", fitting.module, model)

    def _prepare(self, controller: BaseController, model: WorldModel) -> None:
        controller.demands = self.demands
        controller.prepare(model, self.beliefs(model, "train"), self.beliefs(model, "validation"))

    def _planner(self, beside: Fitting) -> Controller:
        """The trained controller, ready to go on training."""
        controller = self._planning(Controller, beside)
        run = saved.load_run(self.folder, "controller")
        self._prepare(controller, run.model)
        controller.lagrangian.findings = run.limits
        fresh = {n: t for n, t in controller.state_dict().items() if n.startswith(NEWER_PARTS)}
        storage.read_weights(self.folder / "controller" / "planner.safetensors", controller, fresh)
        return controller

    def _refitted(self, relevant: Tensor, guard: Guard, beside: Fitting) -> Controller:
        """A new controller, planned in a new model that is spent on these columns."""
        modelling, planning = self._again("model", beside), self._again("controller", beside)
        modelling.module.relevant = relevant
        model = self._fit_model(modelling)[0]
        model.guard = guard
        self._prepare(planning.module, model.requires_grad_(False))
        planning.fit()
        return planning.module

    def finetune(self, scratch: Path) -> None:
        controller = self._planner(fitting := self.fittings.pop("finetune"))
        earlier = Earlier.of(controller.validation, *controller.read(controller.validation))
        focus = None
        found = relevant_columns(controller) if fitting.module.refit else None
        # Every process must take the same way, even if their devices round apart.
        if (relevant := moved(fitting.trainer.strategy.broadcast(moved(found, CPU)))) is not None:
            focus = [f.name for f in compress(self.logs.schema.observed, relevant)]
            log.info("Fitting the model again, on the columns that matter: %s", ", ".join(focus))
            guard, findings = (
                controller.lagrangian.audit.model.guard,
                controller.lagrangian.findings,
            )
            del controller
            gc.collect()  # Its beliefs would double the memory.
            controller = self._refitted(relevant, guard, fitting)
            controller.lagrangian.findings = findings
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
            self._undo_tuning(folder)
        storage.write_json(folder / "outcome.json", outcome | {"focus": focus})

    def examine(self) -> Examined:
        return examine(self.config, self.logs, moved(self.given), self.folder, self.alone)


def _save_controller(folder: Path, controller: BaseController, model: WorldModel) -> None:
    folder.mkdir()
    storage.save_guard(folder, model.guard, controller.lagrangian.findings)
    storage.write_weights(folder / "rule.safetensors", controller.rule)
    storage.write_weights(folder / "planner.safetensors", controller)
