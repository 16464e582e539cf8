"""The `evaluate` stage: judge a learned or a given policy, and draw the report."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evaluation import conduct, targets
from evaluation.behaviour import describe_behaviour
from evaluation.examiner import Examiner
from evaluation.judge import compare, judge, without_interval
from evaluation.limits import overrule
from evaluation.report import render_report
from worldmodel import saved
from worldmodel.beliefs import Beliefs
from worldmodel.devices import CPU, moved, on
from worldmodel.dynamics.diagnostics import diagnose
from worldmodel.dynamics.forecasts import NO_PREDICTION, forecast
from worldmodel.dynamics.model import WorldModel
from worldmodel.logs.reading import Logs
from worldmodel.logs.splits import Splits, cross_fitting_folds
from worldmodel.networks import Situation
from worldmodel.pipeline import hardware, oversight
from worldmodel.pipeline.config import Config
from worldmodel.pipeline.fitting import Fitting
from worldmodel.pipeline.parts import fit_guard, fit_model, notes_of
from worldmodel.pipeline.truth import true_value
from worldmodel.rollout import imagined_returns, spread_starts

log = logging.getLogger(__name__)
RunsOn = dict[str, Any] | None
"""The trainer settings of one device. By default, the CPU."""


def cross_fitted(config: Config, logs: Logs, folder: Path, runs_on: RunsOn = None) -> Examiner:
    """Every episode is judged by a model, encoder included, that was trained without it."""
    among = np.sort(np.concatenate(logs.splits))
    found = cross_fitting_folds(logs.timeline.group[among], config.seed or 0, config.evaluate.folds)
    folds = [Splits(*(among[part] for part in splits)) for splits in found]
    own = config.model.get("trainer") or {}
    section = config.model | {"trainer": {k: v for k, v in own.items() if k not in hardware.KEYS}}
    fittings = (
        Fitting("model", section, config.source, folder, "evaluate", False, runs_on) for _ in folds
    )
    models = [
        (fit_model(f, logs, splits), splits) for f, splits in zip(fittings, folds, strict=True)
    ]
    return Examiner(logs.episodes, models, config.discount)


def likelihood_model(run: saved.Run) -> WorldModel:
    """A model whose beliefs are the policy's: the first, unless fine-tuning fitted another."""
    tuning = run.tuning or {}
    if tuning.get("kept") and tuning.get("focus"):
        return run.model
    model = saved.load_model(run.path / "model")
    model.guard = run.model.guard
    return model


def held_out(
    config: Config,
    logs: Logs,
    given: Tensor | None,
    folder: Path,
    scratch: Path,
    runs_on: RunsOn = None,
) -> tuple[Examiner, targets.Target]:
    """The episodes that judge a run's policy, or the one `given`. Fits log under `scratch`.

    `annotate` and `evaluate` must rank the same requests, so each call draws the same numbers.
    """
    torch.manual_seed(config.seed or 0)
    if given is not None:
        log.info("Fitting a model for each of %d folds", config.evaluate.folds)
        target = targets.given(given)
        return cross_fitted(config, logs, scratch, runs_on).informed_by(target), target
    run = saved.load_run(folder)
    models, target = [(likelihood_model(run), logs.splits)], targets.learned(run.policy.rule)
    return Examiner(logs.episodes, models, config.discount, run.critic), target


@torch.no_grad()
def examine(
    config: Config, logs: Logs, given: Tensor | None, folder: Path, runs_on: RunsOn
) -> tuple[dict[str, Any], Callable[[dict[str, Any]], str]]:
    """The results, and what draws them, for the policy `given` [N, A] or else the folder's own."""
    log.info("Evaluating on %s", "the test split" if given is None else "every episode")
    examiner, target = held_out(config, logs, given, folder, folder, runs_on)
    model = likelihood_model(run := saved.load_run(folder))
    choose: Callable[[Situation], Tensor]
    if given is None:
        choose, critic = run.policy.rule, run.critic
        seen, test = examiner.folds[0].seen, examiner.logs
    else:
        model.guard = fit_guard(config, logs)
        seen, test = (Beliefs.of(model, logs.split(n), config.discount) for n in ("train", "test"))
        choose, critic = targets.cloned(target, seen), None

    values, notes = examiner.fit([target], critic), notes_of(config, logs, given is not None)
    if notes is not None:
        values = examiner.refine(target, values, notes)
    (evidence,) = examiner.evidence(
        [target], values if critic is None else examiner.deflate(target, values)
    )
    results = judge(evidence, notes, config.evaluate.resamples, config.seed or 0)
    imagined = imagined_returns(model, lambda at, _: choose(at), test, spread_starts(test, 4000))
    results["estimates"]["model"] = without_interval(imagined)
    torch.manual_seed(config.seed or 0)
    diagnostics = diagnose(model, seen.episodes, test)
    forecasts = diagnostics.forecasts
    results |= {
        "baselines": _baselines(examiner, model, seen, config),
        "behaviour": describe_behaviour(evidence.episodes, evidence.behaviour, model.schema),
        "prediction": forecasts.overall() if forecasts else NO_PREDICTION,
        "discount": config.discount,
        "horizon": config.data.horizon,
        "stage": run.stage if given is None else "given",
    }
    limits = run.limits if given is None else None
    steps = {
        "logged": conduct.logged_steps(model, test),
        "model_practice": conduct.imagined_steps(model, test, lambda at: at.practice),
        "model_policy": conduct.imagined_steps(model, test, choose),
    }
    results |= {
        "constraints": oversight.constraints(config, examiner, target, limits),
        "support": oversight.support(model, steps, limits),
        "conduct": oversight.measures(logs, model, evidence, steps),
    }
    results |= overrule(results)
    if results["stage"] == "finetune":
        results["finetune"] = _tuning(config, run, examiner, results)
    if given is None:
        with on(CPU):
            results |= true_value(config, saved.load_run(folder).policy)
    return results, lambda whole: render_report(
        whole, model.schema, *moved((evidence, diagnostics, steps)), config.severity
    )


def _tuning(
    config: Config, run: saved.Run, examiner: Examiner, results: dict[str, Any]
) -> dict[str, Any]:
    """What fine-tuning did, with the policy's value and the model's error before and after."""
    first, tuning = saved.load_run(run.path, "controller"), run.tuning
    assert tuning
    is_refitted = bool(tuning.get("focus"))

    def as_first_saw(logs: Beliefs) -> Beliefs:
        return Beliefs.of(first.model, logs.episodes, config.discount) if is_refitted else logs

    def target(logs: Beliefs) -> Tensor:
        return as_first_saw(logs).apply(first.policy.rule)

    def error(model: WorldModel, test: Beliefs) -> dict[str, float | None]:
        torch.manual_seed(config.seed or 0)  # Every forecast in a report starts from the same rows.
        found = forecast(model, examiner.folds[0].seen.episodes, test)
        return {"prediction": found.overall()["model"] if found else None}

    def figures(judged: dict[str, Any]) -> dict[str, Any]:
        """With the error of the model that the report's own forecasts came from."""
        own = {key: judged[key] for key in ("value", "low", "high")}
        return own | {"prediction": results["prediction"]["model"]}

    before = after = figures(results["policy"])
    if tuning["kept"]:
        values = examiner.deflate(target, examiner.fit([target], run.critic))
        (evidence,) = examiner.evidence([target], values)
        before = figures(compare(evidence, config.evaluate.resamples, config.seed or 0))
        if is_refitted:
            before |= error(first.model, as_first_saw(examiner.logs))
        else:
            after |= error(run.model, examiner.logs)
    return {"focus": None, "keeps_limits": True} | tuning | {"before": before, "after": after}


def _baselines(
    examiner: Examiner, model: WorldModel, seen: Beliefs, config: Config
) -> dict[str, Any]:
    schema, each = model.schema, torch.eye(model.schema.n_actions)
    actions = {
        "no_treatment": targets.no_treatment(schema),
        "best_constant": targets.best_constant(model, seen),
    }
    constant = {name: action for name, action in actions.items() if action is not None}
    policies = [targets.fixed(p) for p in (each.mean(0), *(each[a] for a in constant.values()))]
    evidence = examiner.evidence(policies, examiner.fit(policies))
    found = {
        name: compare(one, config.evaluate.resamples, config.seed or 0)
        for name, one in zip(["random", *constant], evidence, strict=True)
    }
    return found | {n: found[n] | {"action": schema.describe(a)} for n, a in constant.items()}
