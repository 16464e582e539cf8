"""From evidence to estimates, intervals and a verdict."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from evaluation.annotations import Notes, c_pdis_episodes
from evaluation.confounding import overturning_strength
from evaluation.estimators import ESTIMATORS, Trajectories, effective_size, wdr, weighted_mean
from evaluation.evidence import Evidence
from evaluation.intervals import Interval, Statistic, bootstrap
from evaluation.verdict import FEWEST_EFFECTIVE, MOST_DRIFT, MOST_UNSUPPORTED, Findings, decide
from worldmodel.networks import pick

PRIMARY = "wdr"
RIVALS = ("wis", "cwpdis")
NO_INTERVAL = "No interval: resampling the test episodes would not show the error of the fit."
NO_SUPPORT = "Too few held-out groups follow the policy closely enough to support this figure."


def rewarded_size(x: Trajectories) -> float:
    """Each step's effective sample size, averaged by how much the policy earns or loses there.

    The whole-episode size understates the evidence when most episodes are decided early.
    """
    stake = x.discounts * weighted_mean(x.reward.abs(), x.relative_weight, None).nan_to_num()
    sizes = effective_size(x.relative_weight)
    return float(sizes @ stake / stake.sum() if stake.any() else sizes[-1])


def unsupported_actions(evidence: Evidence, x: Trajectories, rare: float) -> float:
    """The policy's expected extra actions per episode among those rarer than `rare`."""
    episodes, behaviour = evidence.episodes, evidence.behaviour
    extra = (evidence.policy[: episodes.n_rows] - behaviour).clamp(min=0) * (behaviour < rare)
    chance = episodes.pad(extra.sum(-1) * evidence.followed)
    reaching = torch.nn.functional.pad(x.relative_weight[:, :-1], (1, 0), value=1.0)
    return float(weighted_mean(chance, reaching, None).nan_to_num() @ x.discounts)


def weight_drift(x: Trajectories) -> float:
    """How far the ratios of an episode sum above their count, less three standard errors.

    With the right propensities a ratio averages at most 1, so a positive figure shows wrong ones.
    """
    excess = (x.log_ratio.exp() - 1) @ x.discounts
    return float(excess.mean() - 3 * excess.std(correction=0) / len(excess) ** 0.5)


def imputed_share(evidence: Evidence) -> float:
    """How much of the rewards is missing, counting each term by its usual size."""
    episodes = evidence.episodes
    size = episodes.reward.abs()
    usual = torch.where(
        episodes.ends[:, None], size[episodes.ends].nanmean(0), size[~episodes.ends].nanmean(0)
    )
    usual = torch.where(usual.isnan(), size.nanmean(0), usual)
    if usual.isnan().any():
        return float(size.isnan().any(1).float().mean())
    return float((usual * size.isnan()).sum() / usual.sum().clamp(min=1e-30))


def _assess(
    evidence: Evidence, x: Trajectories, others: dict[str, Statistic], resamples: int, seed: int
) -> tuple[Findings, dict[str, Interval]]:
    """The findings, and the intervals of logged practice and of each of the `others`."""
    episodes, returns = evidence.episodes, evidence.logged_returns
    logged = partial(weighted_mean, returns, None)
    compared: dict[str, Statistic] = {n: partial(ESTIMATORS[n], x) for n in (PRIMARY, *RIVALS)}
    compared["handed back"] = partial(wdr, evidence.trajectories(handed_back=True))

    def gain(statistic: Statistic) -> Statistic:
        return lambda counts: statistic(counts) - logged(counts)

    gains = {f"{name} gain": gain(statistic) for name, statistic in compared.items()}
    statistics = others | compared | gains | {"logged": logged}
    found = bootstrap(statistics, episodes.group, resamples, seed)
    found[PRIMARY] = _hedged(found[PRIMARY], found["handed back"])
    difference = _hedged(found[f"{PRIMARY} gain"], found["handed back gain"])
    unsupported, drift = unsupported_actions(evidence, x, _rare(evidence)), weight_drift(x)
    if unsupported > MOST_UNSUPPORTED or drift > MOST_DRIFT:
        # The weights are wrong, and resampling them would not show by how much.
        found[PRIMARY], difference = Interval(found[PRIMARY].value), Interval(difference.value)
    sizes, change = _sizes(x), (evidence.policy - evidence.logs.practice)[: episodes.n_rows]
    findings = Findings(
        policy=found[PRIMARY],
        difference=difference,
        trusting=found[f"{PRIMARY} gain"],
        rivals={n: found[f"{n} gain"] for n in RIVALS if sizes[n] >= FEWEST_EFFECTIVE},
        groups=len(episodes.group.unique()),
        ess=sizes[PRIMARY],
        unsupported=unsupported,
        drift=drift,
        imputed=imputed_share(evidence),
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


def _sizes(x: Trajectories) -> dict[str, float]:
    whole = float(effective_size(x.relative_weight[:, -1]))
    return dict.fromkeys(ESTIMATORS, rewarded_size(x)) | {"is": whole, "wis": whole}


def compare(evidence: Evidence, resamples: int = 2000, seed: int = 0) -> dict[str, Any]:
    """A policy's value and verdict by the primary estimator alone."""
    findings, _ = _assess(evidence, evidence.trajectories(), {}, resamples, seed)
    return _plain(findings.policy) | {"ess": findings.ess, "verdict": decide(findings)[0]}


def judge(
    evidence: Evidence, notes: Notes | None = None, resamples: int = 2000, seed: int = 0
) -> dict[str, Any]:
    """The part of `results.json` that compares the policy with logged practice."""
    episodes, x = evidence.episodes, evidence.trajectories()
    c_returns, c_weights = c_pdis_episodes(evidence, x, notes)
    estimators: dict[str, Statistic] = {name: partial(f, x) for name, f in ESTIMATORS.items()}
    estimators["c_pdis"] = partial(weighted_mean, c_returns, None)
    excess: Statistic = partial(weighted_mean, c_weights - 1, None)
    findings, found = _assess(evidence, x, estimators | {"excess": excess}, resamples, seed)
    # C-PDIS's weights average 1 unless the chance of each annotation was misjudged.
    if notes and found["excess"].sign and abs(found["excess"].value or 0) > 0.01:
        found["c_pdis"] = Interval(found["c_pdis"].value)
    verdict, reasons = decide(findings)
    sizes = _sizes(x) | {"c_pdis": float(effective_size(c_weights / c_weights.max()))}
    estimates = {name: _plain(found[name]) | {"ess": sizes[name]} for name in estimators}
    strength = None
    if verdict == "better" and findings.difference.low is not None:
        propensity = episodes.pad(pick(evidence.behaviour, episodes.action), 1.0)
        strength = overturning_strength(x, propensity, findings.difference.low)
    return {
        "verdict": verdict,
        "reasons": reasons,
        "logged": _plain(found["logged"]),
        "policy": estimates[PRIMARY] | {"estimator": PRIMARY},
        "difference": _plain(findings.difference),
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


def _rare(evidence: Evidence) -> float:
    """A probability so small that the test split holds about ten such choices, or fewer."""
    return min(max(10 / evidence.episodes.n_rows, 1e-3), 0.1 / evidence.policy.shape[1])


def _plain(interval: Interval) -> dict[str, Any]:
    return interval._asdict() | ({"reason": NO_SUPPORT} if interval.low is None else {})
