"""The stages. Each reads the earlier ones from disk, so `run` equals the four commands."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from evaluation.examiner import Examiner
from evaluation.judge import judge, without_interval
from evaluation.report import render_report
from evaluation.rollout import imagined_returns
from worldmodel import saved
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.diagnostics import forecast
from worldmodel.dynamics.model import WorldModel
from worldmodel.logs.reading import Logs
from worldmodel.pipeline.config import Config
from worldmodel.pipeline.fitting import Fitting
from worldmodel.pipeline.truth import true_value

log = logging.getLogger(__name__)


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

    def beliefs(self, model: WorldModel, split: str) -> Beliefs:
        return Beliefs.of(model, self.logs.split(split), self.config.discount)

    def model(self, scratch: Path) -> None:
        fitting, logs = self.fittings.pop("model"), self.logs
        fitting.module.prepare(logs.schema, logs.split("train"), logs.split("validation"))
        fitting.fit()
        (scratch / "model").mkdir()
        saved.save_model(scratch / "model", fitting.module.model)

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
        train = self.beliefs(model, "train")
        controller.prepare(model, train, self.beliefs(model, "validation"))
        saved.read_weights(self.folder / "controller" / "planner.safetensors", controller)
        fitting.module.prepare(model, controller, train)
        fitting.fit()
        _save_controller(scratch / "finetune", controller)
        saved.save_model(scratch / "finetune", model)
        saved.write_json(scratch / "finetune" / "outcome.json", fitting.module.outcome)

    @torch.no_grad()
    def evaluate(self, scratch: Path) -> None:
        config, run = self.config, saved.load_run(self.folder)
        # Fine-tuning leaves the encoder alone, so this model's beliefs are the policy's too.
        model, rule = saved.load_model(self.folder / "model"), run.policy.rule
        log.info("Evaluating on the test split")
        examiner = Examiner(model, rule, run.critic, self.logs, config.discount)
        follow_logged = config.data.annotations_follow != "target"
        evidence = examiner.evidence(self.logs.split("test"), follow_logged)
        test = evidence.logs
        results = judge(evidence, config.evaluate.resamples, config.seed or 0)
        results["estimates"]["model"] = without_interval(imagined_returns(model, rule, test))
        forecasts = forecast(model, self.logs.split("train"), test)
        results["prediction"] = forecasts.overall() if forecasts else NO_PREDICTION
        results |= {"discount": config.discount, "horizon": config.data.horizon, "stage": run.stage}
        if run.stage == "finetune":
            outcome = saved.read_json(self.folder / "finetune" / "outcome.json")
            results["finetune"] = {key: outcome[key] for key in outcome if key != "format"}
        results |= true_value(config, run.policy)
        page = render_report(results, model.schema, evidence, forecasts)
        (scratch / "report.html").write_text(page, encoding="utf-8")
        saved.write_json(scratch / "results.json", results)


NO_PREDICTION = {
    **dict.fromkeys(("model", "persistence", "linear")),
    "reason": "No measured observation follows a decision in the test split.",
}


def _save_controller(folder: Path, controller: Any) -> None:
    folder.mkdir()
    saved.write_weights(folder / "rule.safetensors", controller.rule)
    saved.write_weights(folder / "planner.safetensors", controller)
