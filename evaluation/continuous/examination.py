"""Everything that `evaluate` finds about a continuous controller."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evaluation import limits
from evaluation.continuous.baselines import baselines, by_model
from evaluation.continuous.judge import Assessment, Ledger, assess
from evaluation.continuous.stretches import Stretches
from evaluation.continuous.values import fit_values
from evaluation.continuous.weights import kernel_ratios
from evaluation.judge import PRIMARY, in_plain_values, without_interval
from evaluation.verdict import FEWEST_EFFECTIVE, decide
from worldmodel.continuous.costs import Costs
from worldmodel.continuous.forecasts import Forecasts, forecast
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.rollout import Course, fly
from worldmodel.continuous.saved import ContinuousRun
from worldmodel.dynamics.forecasts import NO_PREDICTION
from worldmodel.logs.batches import CHUNK_ROWS
from worldmodel.networks import take

IMAGINED_STEPS = 30_000


class Case(NamedTuple):
    run: ContinuousRun
    train: Recording
    validation: Recording
    test: Recording
    costs: Costs
    discount: float


class Exhibits(NamedTuple):
    """What the report draws. Levers are [steps, D], as z-scores."""

    forecasts: Forecasts | None
    logged: Tensor
    logged_moves: Tensor
    proposed: Tensor
    """In the model's rollouts."""
    proposed_moves: Tensor
    advised: Tensor
    """After each logged history of the test split, beside its `latest` values."""
    latest: Tensor
    taken: Tensor
    log_ratio: Tensor
    """Of those steps, at the widest kernel."""


def _paid(case: Case, logs: Recording) -> Tensor:
    """[N, 1 + C] The reward and the costs, with the model's mean where one is missing."""
    model, parts = case.run.model, []
    paid = torch.cat([logs.reward.sum(1, keepdim=True), logs.cost], 1)
    for rows in (missing := paid.isnan().any(1).nonzero()[:, 0]).split(CHUNK_ROWS):
        if len(rows):
            copies = rows.repeat(model.sizes.members)
            history, control = take(logs.history, copies), logs.control[copies]
            step = model.imagine(
                history, control, take(logs.history, copies + (logs.left[copies] > 0))
            )
            sources = history.latest, step.following, control, history.controls[..., 0]
            terms = model.terms(step.guessed, logs.ends[copies].float(), *sources)
            terms, cost = (
                guess.unflatten(0, (-1, len(rows))).mean(0)
                for guess in (terms, case.costs(step.inputs, *sources))
            )
            reward = torch.where(logs.reward[rows].isnan(), terms, logs.reward[rows]).sum(1, True)
            parts.append(
                torch.cat([reward, torch.where(logs.cost[rows].isnan(), cost, logs.cost[rows])], 1)
            )
    return paid.index_copy(0, missing, torch.cat([paid[:0], *parts]))


def _ledgers(case: Case, at: Stretches, paid: Tensor, own: tuple[Tensor, Tensor]) -> list[Ledger]:
    model, test = case.run.model, case.test
    values = fit_values(model, case.train, _paid(case, case.train), own[0], case.discount)
    features = model.memory.features(test.history)[at.rows]
    columns = (
        paid[at.rows],
        values.bounded(features, at.left, test.control[at.rows]),
        values.bounded(features, at.left, own[1][at.rows]),
        values.bounded(features, at.left),
    )
    rows = at.rows[at.inside]
    size = test.reward[rows].abs().nanmean(0).nan_to_num(1)
    gaps = [
        test.reward[rows].isnan().float().mean(0) @ size / size.sum().clamp(min=1e-30),
        *test.cost[rows].isnan().float().mean(0),
    ]
    return [
        Ledger(
            columns[0][..., i],
            columns[1][..., i],
            columns[2][..., i],
            columns[3][..., i],
            float(d),
            float(gap),
        )
        for i, (d, gap) in enumerate(zip(values.discounts, gaps, strict=True))
    ]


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
            f"{findings.ess:.0f}, and a verdict needs {FEWEST_EFFECTIVE}"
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


def _conduct(case: Case, exhibits: Exhibits) -> dict[str, Any]:
    found = {}
    for i, lever in enumerate(case.run.model.schema.levers):
        proposed = exhibits.proposed[:, i].double() * lever.std + lever.mean
        proposed = proposed.clamp(lever.low, lever.high)
        slack = 1e-4 * lever.std
        outside = (proposed < lever.least - slack) | (proposed > lever.most + slack)
        moves = {"logged": exhibits.logged_moves, "model_policy": exhibits.proposed_moves}
        found[lever.name] = {
            "logged_range": [lever.least, lever.most],
            "model_range": [float(proposed.min()), float(proposed.max())],
            "model_outside": float(outside.float().mean()),
            "travel": {
                name: float(own[:, i].abs().mean() * lever.std) if len(own) else None
                for name, own in moves.items()
            },
        }
    return found


def _steps(course: Course, n: int) -> tuple[Tensor, Tensor]:
    """The levers and their moves, in a sample of the steps by the chance of reaching each."""
    reached = torch.rand(course.reached.shape) < course.reached
    moves = (course.control - course.before)[:, 1:, :n]
    return course.control[..., :n][reached], moves[reached[:, 1:]]


@torch.no_grad()
def examine(
    case: Case, bounds: Mapping[str, float | str], resamples: int, seed: int
) -> tuple[dict[str, Any], Exhibits]:
    """Most of `results.json`. `bounds` holds each constraint's limit."""
    run, train, validation, test, costs, discount = case
    model, pilot, n = run.model, run.pilot, run.pilot.actor.n_levers
    paid, decisions = _paid(case, test), (pilot.at(train), pilot.at(test))
    at, own = Stretches.of(model, test, paid[:, 0]), (decisions[0].control, decisions[1].control)
    ratios, all_held = kernel_ratios(pilot, train, test, own), not pilot.actor.free.any()
    ledgers = _ledgers(case, at, paid, own)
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
        *_steps(course, n),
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
        "conduct": _conduct(case, exhibits),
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
