"""The parts of `results.json` on limits, support and conduct."""

from typing import Any

from controllers.audit import SUPPORT
from evaluation import conduct
from evaluation.evidence import Evidence
from evaluation.examiner import Examiner
from evaluation.limits import judge_cost
from evaluation.targets import Target
from worldmodel.dynamics.model import WorldModel
from worldmodel.logs.reading import Logs
from worldmodel.logs.sheets import plain
from worldmodel.pipeline.config import Config

Limits = dict[str, Any] | None
"""What training found about each limit. None for a given policy, which had no training."""


def constraints(
    config: Config, examiner: Examiner, target: Target, limits: Limits
) -> dict[str, Any]:
    found, pairs = {}, zip(config.constraints.items(), examiner.for_costs(), strict=True)
    for (name, constraint), own in pairs:
        values = own.fit([target])
        (evidence,) = own.evidence(
            [target], values if limits is None else own.deflate(target, values)
        )
        judged = judge_cost(evidence, constraint.limit, config.evaluate.resamples, config.seed or 0)
        found[name] = judged | {"training": (limits or {}).get(name)}
    return found


def support(
    model: WorldModel, steps: dict[str, conduct.Steps], limits: Limits
) -> dict[str, Any] | None:
    shares = conduct.support(model, steps)
    return shares and shares | {"training": (limits or {}).get(SUPPORT)}


def measures(
    logs: Logs, model: WorldModel, evidence: Evidence, steps: dict[str, conduct.Steps]
) -> dict[str, Any]:
    actions = {plain(column.name) for column in model.schema.actions}
    return {
        "concordance": conduct.concordance(evidence.logs, evidence.policy),
        # A cost that reads an action is a budget, and does not say that the state was unsafe.
        "intensification": {
            name: conduct.intensification(model, evidence.logs, evidence.policy, i)
            for i, (name, cost) in enumerate(logs.costs.items())
            if not actions & set(map(plain, cost.sources.values()))
        },
        "mortality": conduct.mortality(model, logs.split("train"), steps),
        "action_change": conduct.action_change(model, steps),
    }
