"""The stages for episodes with discrete actions."""

import logging
from itertools import compress
from pathlib import Path

from torch import Tensor

from controllers import BaseController, Controller
from controllers.tuning.relevance import relevant_columns
from controllers.validation import Earlier
from worldmodel import saved, storage
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.diagnostics import diagnose
from worldmodel.dynamics.finishing import finish
from worldmodel.dynamics.model import WorldModel
from worldmodel.errors import InputError
from worldmodel.guardian import Guard
from worldmodel.pipeline.base_stages import BaseStages, Examined
from worldmodel.pipeline.board import log_diagnostics
from worldmodel.pipeline.examination import examine, fit_guard, fit_model, notes_of
from worldmodel.pipeline.fitting import Fitting

log = logging.getLogger(__name__)
NEWER_PARTS = ("noise.", "rule.price")
"""A planner of an earlier release may lack these, and then starts fresh ones."""


class Stages(BaseStages):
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
        controller.demands = self.demands
        controller.prepare(model, self.beliefs(model, "train"), self.beliefs(model, "validation"))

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
        storage.read_weights(self.folder / "controller" / "planner.safetensors", controller, fresh)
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
            self._undo_tuning(folder)
        storage.write_json(folder / "outcome.json", outcome | {"focus": focus})

    def examine(
        self,
    ) -> Examined:
        return examine(self.config, self.logs, self.given, self.folder)


def _save_controller(folder: Path, controller: BaseController, model: WorldModel) -> None:
    folder.mkdir()
    storage.save_guard(folder, model.guard, controller.lagrangian.findings)
    storage.write_weights(folder / "rule.safetensors", controller.rule)
    storage.write_weights(folder / "planner.safetensors", controller)
