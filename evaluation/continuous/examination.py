"""Everything that `evaluate` finds about a continuous controller."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from evaluation import limits
from evaluation.continuous.baselines import baselines, by_model
from evaluation.continuous.conduct import Exhibits, describe_levers, lever_steps
from evaluation.continuous.judge import Assessment, assess
from evaluation.continuous.ledgers import Case, ledgers_of, paid_in
from evaluation.continuous.stretches import Stretches
from evaluation.continuous.weights import kernel_ratios
from evaluation.judge import PRIMARY, in_plain_values, without_interval
from evaluation.verdict import FEWEST_EFFECTIVE, decide
from worldmodel.continuous.forecasts import forecast
from worldmodel.continuous.rollout import fly
from worldmodel.dynamics.forecasts import NO_PREDICTION

IMAGINED_STEPS = 30_000


def _figures(found: Assessment, imagined: Tensor, logged: Tensor) -> dict[str, Any]:
    """By importance sampling if the logs allow it. Otherwise by the model, against what the same
    stretches `logged`."""
    findings, figures = found.findings, {"logged": in_plain_values(found.logged)}
    if found.is_weighed:
        policy = in_plain_values(findings.policy) | {"estimator": PRIMARY, "ess": findings.ess}
        return figures | {"policy": policy, "difference": in_plain_values(findings.difference)}
    gain = imagined.mean() - logged.mean()
    policy = by_model(imagined) | {"estimator": "model", "ess": findings.ess}
    return figures | {"policy": policy, "difference": by_model(gain)}


def _verdict(found: Assessment, gain: float, all_held: bool) -> dict[str, Any]:
    if all_held:
        reason = (
            "No action moved enough, apart from feedback, for its effect to be learned, so the "
            "controller only copies logged practice, and not exactly: keep the present one. Logs "
            "with deliberate steps would help."
        )
        return {"verdict": "inconclusive", "reasons": [reason]}
    if found.is_weighed:
        return dict(zip(("verdict", "reasons"), decide(found.findings), strict=True))
    findings = found.findings
    why, change = (
        (
            f"weighted by how closely they follow the controller, they count as "
            f"{int(findings.ess)}, and a verdict needs {FEWEST_EFFECTIVE}"
        ),
        "gain" if gain > 0 else "loss",
    )
    if findings.ess >= FEWEST_EFFECTIVE:
        why = "the controller goes where they seldom do, or the groups are too few"
    reasons = [
        f"Only the world model vouches for the {change} of {abs(gain):.3g}. "
        f"The held-out logs cannot check it: {why}.",
        "Logs with more random variation in the actions would help, or a shorter data.horizon. "
        "Otherwise only a supervised trial can confirm it.",
    ]
    return {"verdict": "inconclusive", "reasons": reasons}


@torch.no_grad()
def examine(
    case: Case, bounds: Mapping[str, float | str], resamples: int, seed: int
) -> tuple[dict[str, Any], Exhibits]:
    """Most of `results.json`. `bounds` holds each constraint's limit."""
    run, train, validation, test, costs, discount = case
    model, pilot, n = run.model, run.pilot, run.pilot.actor.n_levers
    paid, decisions = paid_in(case, test), (pilot.at(train), pilot.at(test))
    at, own = Stretches.of(model, test, paid[:, 0]), (decisions[0].control, decisions[1].control)
    ratios, all_held = kernel_ratios(pilot, train, test, own), not pilot.actor.free.any()
    ledgers = ledgers_of(case, at, paid, own)
    assessed = [
        assess(at, ledger, ratios, float(not all_held), resamples, seed) for ledger in ledgers
    ]

    some = torch.randperm(len(at.spans))[: max(8, IMAGINED_STEPS // model.sizes.reach.longest)]
    starts = at.spans.first(at.rows)[some].repeat(-(-16 // len(some)))
    course, overruled = fly(pilot, test, starts, costs, seed)
    value = course.value(discount)
    if model.schema.series:
        course, overruled = fly(pilot, test, starts, costs, seed, settle=True)
    imagined = torch.cat([value[:, None], course.total(course.cost)], 1)
    figures = [
        _figures(a, own, a.returns[some]) for a, own in zip(assessed, imagined.T, strict=True)
    ]

    forecasts, moved = forecast(model, train, validation, test), train.acted & train.follows
    exhibits = Exhibits(
        forecasts,
        train.control[train.acted][:, :n],
        (train.control - train.history.controls[..., 0])[moved][:, :n],
        *lever_steps(course, n),
        own[1][test.acted],
        test.history.latest[test.acted],
        test.control[test.acted],
        ratios.log_ratio[test.acted, -1],
    )
    main, guardian = assessed[0], pilot.guardian
    fitted = {
        "fqe": without_interval(at.spans.first(ledgers[0].v)),
        "model": by_model(imagined[:, 0]),
    }
    results = _verdict(main, figures[0]["difference"]["value"], all_held) | figures[0]
    constraints = {}
    for (name, limit), found, row in zip(bounds.items(), assessed[1:], figures[1:], strict=True):
        constraints[name] = row | {
            "limit": limit,
            "status": _status(found, row, limit),
            "training": run.limits.get(name),
            "ess": found.findings.ess,
            "imputed_share": found.findings.imputed,
        }
    support = {
        "false_alarms": guardian and guardian.rate,
        "model_policy": float((overruled * course.reached).sum() / course.reached.sum()),
        "advice": float((~decisions[1].supported).float().mean()),
    }
    results |= {
        "estimates": main.estimates | fitted,
        "confounding": None,
        "baselines": baselines(pilot, train, test, starts, discount),
        "prediction": forecasts.overall() if forecasts else NO_PREDICTION,
        "actions": {name: effect.summary() for name, effect in run.effects.items()},
        "conduct": describe_levers(model.schema.levers, exhibits),
        "support": support if guardian else None,
        "constraints": constraints,
        "test": {
            "groups": main.findings.groups,
            "episodes": len(at.spans),
            "decisions": int(at.inside.sum()),
            "propensities": "logged" if ratios.are_logged else "estimated",
            "cut_share": float(at.is_cut.float().mean()),
            "imputed_share": main.findings.imputed,
            "unsupported_actions": main.findings.unsupported,
        },
        "discount": discount,
        "horizon": model.sizes.reach.longest,
        "stage": run.stage,
    }
    tuning = {"finetune": run.tuning} if run.tuning else {}
    return results | limits.overrule(results) | tuning, exhibits


def _status(found: Assessment, figures: dict[str, Any], limit: float | str) -> limits.Status:
    if found.is_weighed:
        return limits.status(found.findings, limit)
    value, bar = (
        (figures["difference"], 0.0) if isinstance(limit, str) else (figures["policy"], limit)
    )
    return "exceeded" if value["value"] > bar + 1e-9 else "unconfirmed"
