"""The stages. Each reads the earlier ones from disk, so `run` equals the four commands."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from controllers import Controller
from worldmodel import saved
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.diagnostics import diagnose
from worldmodel.dynamics.finishing import finish
from worldmodel.dynamics.model import WorldModel
from worldmodel.errors import InputError
from worldmodel.logs.reading import Logs
from worldmodel.pipeline.board import log_diagnostics
from worldmodel.pipeline.config import Config
from worldmodel.pipeline.examination import examine, fit_model
from worldmodel.pipeline.fitting import Fitting
from worldmodel.pipeline.folder import RunFolder


@dataclass
class Stages:
    """Each method writes its stage's outputs under `scratch`."""

    config: Config
    logs: Logs
    fittings: dict[str, Fitting]
    """Each is let go once used, with the beliefs that it holds."""
    folder: Path
    planner: dict[str, Any]
    """The section of the controller that fine-tuning goes on training."""
    given: Tensor | None
    """[N, A] The user's own policy, to judge in place of a learned one."""

    def beliefs(self, model: WorldModel, split: str) -> Beliefs:
        return Beliefs.of(model, self.logs.split(split), self.config.discount)

    def model(self, scratch: Path) -> None:
        fitting = self.fittings.pop("model")
        model = fit_model(fitting, self.logs, self.logs.splits)
        finish(model, train := self.beliefs(model, "train"))
        found = diagnose(model, train.episodes, self.beliefs(model, "validation"), origins=400)
        log_diagnostics(fitting.trainer, found)
        (scratch / "model").mkdir()
        saved.save_model(scratch / "model", model)

    def controller(self, scratch: Path) -> None:
        fitting, model = self.fittings.pop("controller"), saved.load_model(self.folder / "model")
        fitting.module.prepare(
            model, self.beliefs(model, "train"), self.beliefs(model, "validation")
        )
        fitting.fit()
        _save_controller(scratch / "controller", fitting.module)

    def finetune(self, scratch: Path) -> None:
        fitting, model = self.fittings.pop("finetune"), saved.load_model(self.folder / "model")
        controller = Fitting("controller", self.planner, self.config.source, self.folder).module
        if not isinstance(controller, Controller):
            raise InputError(
                f"{type(controller).__name__} does not plan in the world model, so fine-tuning "
                "the model would not change it. Run evaluate next."
            )
        train = self.beliefs(model, "train")
        controller.prepare(model, train, self.beliefs(model, "validation"))
        # A planner of format 1 has no noise head, and starts a fresh one.
        fresh = controller.noise.state_dict(prefix="noise.")
        saved.read_weights(self.folder / "controller" / "planner.safetensors", controller, fresh)
        fitting.module.prepare(model, controller, train)
        fitting.fit()
        _save_controller(scratch / "finetune", controller)
        saved.save_model(scratch / "finetune", model)
        saved.write_json(scratch / "finetune" / "outcome.json", fitting.module.outcome)

    def evaluate(self, scratch: Path) -> None:
        reads = RunFolder(self.folder).count_test_read()
        results, page = examine(self.config, self.logs, self.given, self.folder, reads)
        (scratch / "report.html").write_text(page, encoding="utf-8")
        saved.write_json(scratch / "results.json", results)


def _save_controller(folder: Path, controller: Any) -> None:
    folder.mkdir()
    saved.write_weights(folder / "rule.safetensors", controller.rule)
    saved.write_weights(folder / "planner.safetensors", controller)
