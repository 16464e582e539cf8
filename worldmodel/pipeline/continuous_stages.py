"""The stages for continuous actions, and for one long series."""

import logging
from pathlib import Path

from controllers.continuous import Backprop, ContinuousController
from controllers.continuous.base import Task
from evaluation.continuous.examination import examine
from evaluation.continuous.ledgers import Case
from evaluation.report.engineering import render_report
from worldmodel import saved, storage
from worldmodel.continuous.costs import Costs
from worldmodel.continuous.effects import find_effects
from worldmodel.continuous.model import ContinuousModel
from worldmodel.continuous.pilot import fit_guardian
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.saved import ContinuousRun, save_actor, save_model
from worldmodel.devices import CPU, moved, on
from worldmodel.guardian import Guard
from worldmodel.pipeline.base_stages import BaseStages, Examined
from worldmodel.pipeline.driving import true_value

log = logging.getLogger(__name__)


class ContinuousStages(BaseStages):
    def recording(self, model: ContinuousModel, split: str) -> Recording:
        logs = self.logs
        return Recording.of(model.memory, logs.episodes, logs.rows(split), logs.schema.series)

    def _costs(self, model: ContinuousModel, train: Recording) -> Costs:
        texts = [str(formula.expression) for formula in self.logs.costs.values()]
        return Costs(model.schema, model.memory, texts, train)

    def model(self, scratch: Path) -> None:
        fitting = self.fittings.pop("model")
        fitting.module.prepare(self.logs)
        fitting.fit()
        (scratch / "model").mkdir()
        save_model(scratch / "model", fitting.module.model, fitting.module.effects)

    def _prepare(self, controller: ContinuousController, run: ContinuousRun) -> None:
        model, pilot = run.model, run.pilot
        train, validation = (self.recording(model, name) for name in ("train", "validation"))
        guardian = pilot.guardian
        if run.stage == "model":
            guardian = fit_guardian(self.config.guard, model, train, validation)
        task = Task(
            model,
            Guard(self.logs.rulebook, guardian),
            train,
            validation,
            self.config.discount,
            self.demands,
            self._costs(model, train),
            held=[name for name, effect in run.effects.items() if not effect.learnable],
            max_change=dict(sorted(self.config.move_limits.values(), reverse=True)),
            dead_time=max(effect.dead_time for effect in run.effects.values()),
        )
        controller.prepare(task)

    def controller(self, scratch: Path) -> None:
        fitting, run = self.fittings.pop("controller"), ContinuousRun.open(self.folder, "model")
        for name, effect in run.effects.items():
            if not effect.learnable:
                log.warning("%s is left to logged practice. %s", name, effect.reason)
        self._prepare(fitting.module, run)
        fitting.fit()
        _save_controller(scratch / "controller", fitting.module)

    def finetune(self, scratch: Path) -> None:
        fitting, run = self.fittings.pop("finetune"), ContinuousRun.open(self.folder, "controller")
        controller = self._planning(Backprop, fitting)
        self._prepare(controller, run)
        controller.resume(run.pilot.actor, run.limits)
        fitting.module.prepare(controller, run.effects)
        fitting.fit()
        folder, outcome = scratch / "finetune", fitting.module.outcome
        if outcome["kept"]:
            _save_controller(folder, controller)
            found = find_effects(run.model, controller.task.train)
            # What was left to practice stays so, and what was not keeps its findings.
            same = {n: e for n, e in found.items() if e.learnable == run.effects[n].learnable}
            save_model(folder, run.model, run.effects | same)
        else:
            self._undo_tuning(folder)
        storage.write_json(folder / "outcome.json", outcome)

    def examine(self) -> Examined:
        log.info("Evaluating on the test split")
        config, run = self.config, ContinuousRun.open(self.folder, saved.last_stage(self.folder))
        train, validation, test = (self.recording(run.model, n) for n in self.logs.splits._fields)
        limits = {name: constraint.limit for name, constraint in config.constraints.items()}
        case = Case(run, train, validation, test, self._costs(run.model, train), config.discount)
        results, exhibits = examine(case, limits, config.evaluate.resamples, config.seed or 0)
        with on(CPU):
            run = ContinuousRun.open(self.folder, run.stage)
            results |= true_value(config, run.policy, results["horizon"])
        return results, lambda whole: render_report(
            whole, run, moved(exhibits), config.severity, config.evaluate.show_rows
        )


def _save_controller(folder: Path, controller: ContinuousController) -> None:
    folder.mkdir()
    storage.save_guard(folder, controller.task.guard, controller.limits.findings)
    save_actor(folder, controller.actor)
