"""From evidence to estimates, intervals and a verdict."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from evaluation.estimators import ESTIMATORS, Trajectories, effective_size, wdr, weighted_mean
from evaluation.evidence import Evidence
from evaluation.intervals import Interval, Statistic, bootstrap
from evaluation.verdict import FEWEST_EFFECTIVE, Findings, decide

PRIMARY = "wdr"
NO_INTERVAL = "No interval: resampling the test episodes would not show the error of the fit."
NO_SUPPORT = "Too few test groups carry weight under this estimator."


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


def judge(evidence: Evidence, resamples: int = 2000, seed: int = 0) -> dict[str, Any]:
    """The part of `results.json` that compares the policy with logged practice."""
    episodes, x = evidence.episodes, evidence.trajectories()
    returns = evidence.logged_returns
    logged = partial(weighted_mean, returns, None)
    c_returns, c_weights = evidence.counterfactual(x)

    def less_logged(statistic: Statistic) -> Statistic:
        return lambda counts: statistic(counts) - logged(counts)

    estimators: dict[str, Statistic] = {name: partial(f, x) for name, f in ESTIMATORS.items()}
    estimators["c_pdis"] = partial(weighted_mean, c_returns, None)
    handed_back = partial(wdr, evidence.trajectories(handed_back=True))
    statistics: dict[str, Statistic] = {
        **estimators,
        **{f"{name} gain": less_logged(estimators[name]) for name in (PRIMARY, "wis", "cwpdis")},
        "handed back": handed_back,
        "handed back gain": less_logged(handed_back),
        "logged": logged,
    }
    found = bootstrap(statistics, episodes.group, resamples, seed)
    found[PRIMARY] = found[PRIMARY].widened(found["handed back"])

    whole, rewarded = float(effective_size(x.relative_weight[:, -1])), rewarded_size(x)
    sizes = dict.fromkeys(estimators, rewarded) | {"is": whole, "wis": whole}
    sizes["c_pdis"] = float(effective_size(c_weights / c_weights.max()))
    rivals = [name for name in ("wis", "cwpdis") if sizes[name] >= FEWEST_EFFECTIVE]
    change = (evidence.policy - evidence.logs.practice)[: episodes.n_rows]
    findings = Findings(
        policy=found[PRIMARY],
        difference=found[f"{PRIMARY} gain"].widened(found["handed back gain"]),
        trusting=found[f"{PRIMARY} gain"],
        rivals={name: found[f"{name} gain"] for name in rivals},
        groups=len(episodes.group.unique()),
        ess=rewarded,
        unsupported=unsupported_actions(evidence, x, _rare(evidence)),
        imputed=imputed_share(evidence),
        return_range=(float(returns.min()), float(returns.max())),
        departure=float(change.abs().sum(-1).mean() / 2),
    )
    verdict, reasons = decide(findings)
    estimates = {name: _plain(found[name]) | {"ess": sizes[name]} for name in estimators}
    return {
        "verdict": verdict,
        "reasons": reasons,
        "logged": _plain(found["logged"]),
        "policy": estimates[PRIMARY] | {"estimator": PRIMARY},
        "difference": _plain(findings.difference),
        "estimates": estimates | {"fqe": without_interval(evidence.value[episodes.first_rows])},
        "test": {
            "groups": findings.groups,
            "episodes": len(episodes),
            "decisions": episodes.n_rows,
            "propensities": "estimated" if episodes.propensity is None else "logged",
            "annotations": 0 if (a := episodes.annotations) is None else int(a.isfinite().sum()),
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
