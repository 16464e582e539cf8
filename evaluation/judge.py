"""From evidence to estimates, intervals and a verdict."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from evaluation import checks
from evaluation.annotations import Notes
from evaluation.augmented import Augmented
from evaluation.confounding import overturning_strength
from evaluation.estimators import (
    ESTIMATORS,
    Trajectories,
    capped_wdr,
    effective_size,
    wdr,
    weighted_mean,
)
from evaluation.evidence import Evidence
from evaluation.intervals import Interval, Statistic, bootstrap, with_gains
from evaluation.verdict import FEWEST_EFFECTIVE, MOST_DRIFT, MOST_UNSUPPORTED, Findings, decide
from worldmodel.networks import pick

PRIMARY = "capped_wdr"
RIVALS = ("wis", "cwpdis")
NO_INTERVAL = "No interval: resampling the test episodes would not show the error of the fit."
NO_SUPPORT = "Too few held-out groups follow the policy closely enough to support this figure."


class Method(NamedTuple):
    """An estimator that can give a verdict, with the checks on its weights."""

    name: str
    estimate: Statistic
    cautious: Statistic
    """A noisier form that leans less on fitted values. The interval covers this one's too."""
    handed_back: Statistic
    x: Trajectories
    ess: float
    unsupported: float
    drift: float

    @property
    def sound(self) -> bool:
        """Otherwise the weights are wrong, and resampling them would not show by how much."""
        return self.unsupported <= MOST_UNSUPPORTED and self.drift <= MOST_DRIFT


def _doubly_robust(evidence: Evidence) -> Method:
    x = evidence.trajectories()
    return Method(
        PRIMARY,
        partial(capped_wdr, x),
        partial(wdr, x),
        partial(wdr, evidence.trajectories(handed_back=True)),
        x,
        checks.rewarded_size(x),
        checks.unsupported_actions(evidence, x, evidence.behaviour),
        checks.weight_drift(x),
    )


def _counterfactual(evidence: Evidence, notes: Notes, x: Trajectories) -> Method:
    augmented = Augmented(evidence, notes)
    weights, x = augmented.weights, augmented.reweighted(x)
    estimate = partial(weighted_mean, augmented.returns(), None)
    return Method(
        "c_pdis",
        estimate,
        estimate,
        partial(weighted_mean, augmented.returns(handed_back=True), None),
        x,
        float(effective_size(weights / weights.max())),
        checks.unsupported_actions(evidence, x, augmented.behaviour),
        checks.total_drift(weights),
    )


def _whole_size(x: Trajectories) -> float:
    return float(effective_size(x.final_weight))


def _assess(
    evidence: Evidence,
    method: Method,
    plain: Method,
    others: dict[str, Statistic],
    resamples: int,
    seed: int,
) -> tuple[Findings, dict[str, Interval]]:
    """The findings by `method`, and the intervals of logged practice and of the `others`.

    The rival estimators use the weights of `plain`, which no annotation has touched.
    """
    episodes, returns = evidence.episodes, evidence.logged_returns
    logged = partial(weighted_mean, returns, None)
    sizes = zip(RIVALS, (_whole_size(plain.x), plain.ess), strict=True)
    rivals = [name for name, size in sizes if size >= FEWEST_EFFECTIVE and plain.sound]
    forms = {form: getattr(method, form) for form in ("estimate", "cautious", "handed_back")}
    compared = forms | {name: partial(ESTIMATORS[name], plain.x) for name in rivals}
    found = bootstrap(others | with_gains(compared, logged), episodes.group, resamples, seed)
    if episodes.propensity is None:
        # Estimated propensities leave a bias, their error times the values' error. No resample
        # shows it, but it is of the order of the noise that those errors put into the gain.
        gain_noise = found["estimate gain"]
        found |= {name: found[name].blurred(gain_noise) for name in ("estimate", "estimate gain")}

    def widest(suffix: str) -> Interval:
        estimate, cautious, handed_back = (found[form + suffix] for form in forms)
        if not method.sound:
            return Interval(estimate.value)
        return estimate.widened(_hedged(cautious, handed_back))

    change = (evidence.policy - evidence.logs.practice)[: episodes.n_rows]
    findings = Findings(
        policy=widest(""),
        difference=widest(" gain"),
        trusting=found["estimate gain"].widened(found["cautious gain"]),
        rivals={name: found[f"{name} gain"] for name in rivals},
        groups=len(episodes.group.unique()),
        ess=method.ess,
        unsupported=method.unsupported,
        drift=method.drift,
        imputed=checks.imputed_share(evidence),
        return_range=(float(returns.min()), float(returns.max())),
        departure=float(change.abs().sum(-1).mean() / 2),
    )
    return findings, found


def _hedged(trusting: Interval, handed_back: Interval) -> Interval:
    """Allow the part of a gain that only fitted values vouch for to be none, or 25% more."""
    value, low, high = trusting
    if value is None or low is None or high is None or handed_back.value is None:
        return Interval(value)
    more = (value - handed_back.value) / 4
    return trusting.widened(handed_back).widened(Interval(None, low + more, high + more))


def assess(evidence: Evidence, resamples: int, seed: int) -> tuple[Findings, dict[str, Any]]:
    """By the primary estimator alone: the findings, and their figures in plain values."""
    method = _doubly_robust(evidence)
    findings, found = _assess(evidence, method, method, {}, resamples, seed)
    figures = {
        "policy": findings.policy,
        "logged": found["logged"],
        "difference": findings.difference,
    }
    return findings, {name: in_plain_values(interval) for name, interval in figures.items()}


def compare(evidence: Evidence, resamples: int = 2000, seed: int = 0) -> dict[str, Any]:
    """A policy's value and verdict by the primary estimator alone."""
    findings, figures = assess(evidence, resamples, seed)
    return figures["policy"] | {"ess": findings.ess, "verdict": decide(findings)[0]}


def judge(
    evidence: Evidence, notes: Notes | None = None, resamples: int = 2000, seed: int = 0
) -> dict[str, Any]:
    """The part of `results.json` that compares the policy with logged practice."""
    episodes, plain = evidence.episodes, _doubly_robust(evidence)
    x, whole = plain.x, _whole_size(plain.x)
    methods = {name: plain._replace(estimate=partial(f, x)) for name, f in ESTIMATORS.items()}
    methods |= {name: methods[name]._replace(ess=whole) for name in ("is", "wis")}
    methods[PRIMARY] = plain
    methods["c_pdis"] = (
        _counterfactual(evidence, notes, x) if notes else methods["pdis"]._replace(ess=whole)
    )
    primary = methods["c_pdis"] if notes and notes.trusted else plain
    statistics = {name: method.estimate for name, method in methods.items()}
    findings, found = _assess(evidence, primary, plain, statistics, resamples, seed)
    found |= {name: Interval(found[name].value) for name, m in methods.items() if not m.sound}
    found[primary.name] = findings.policy
    estimates = {name: in_plain_values(found[name]) | {"ess": m.ess} for name, m in methods.items()}
    verdict, reasons = decide(findings)
    strength = None
    if verdict == "better" and findings.difference.low is not None:
        propensity = pick(evidence.behaviour, episodes.action)
        strength = overturning_strength(primary.x, propensity, findings.difference.low)
    return {
        "verdict": verdict,
        "reasons": reasons,
        "logged": in_plain_values(found["logged"]),
        "policy": estimates[primary.name] | {"estimator": primary.name},
        "difference": in_plain_values(findings.difference),
        "estimates": estimates | {"fqe": without_interval(evidence.value[episodes.first_rows])},
        "confounding": strength,
        "test": {
            "groups": findings.groups,
            "episodes": len(episodes),
            "decisions": episodes.n_rows,
            "propensities": "estimated" if episodes.propensity is None else "logged",
            "annotations": int(notes.values[episodes.source].isfinite().sum()) if notes else 0,
            "cut_share": evidence.cut_share,
            "steps_followed": evidence.steps_followed,
            "imputed_share": findings.imputed,
            "unsupported_actions": findings.unsupported,
            "departure": findings.departure,
        },
    }


def without_interval(values: Tensor) -> dict[str, Any]:
    """The mean of a fitted model's values [E] at the first steps."""
    return Interval(float(values.mean()))._asdict() | {"reason": NO_INTERVAL}


def in_plain_values(interval: Interval) -> dict[str, Any]:
    return interval._asdict() | ({"reason": NO_SUPPORT} if interval.low is None else {})
