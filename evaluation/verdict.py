"""Better, worse, or "these logs cannot tell", with the reasons and what would help."""

from dataclasses import dataclass
from typing import Literal

from evaluation.intervals import Interval

Verdict = Literal["better", "worse", "inconclusive"]
FEWEST_GROUPS = 30
FEWEST_EFFECTIVE = 30
MOST_UNSUPPORTED = 0.1
MOST_DRIFT = 0.1
MOST_IMPUTED = 0.2


@dataclass(frozen=True)
class Findings:
    """What the verdict is decided from. Differences are the policy less logged practice."""

    policy: Interval
    difference: Interval
    trusting: Interval
    """The narrower difference that trusts fitted values where the logs cannot follow the policy."""
    rivals: dict[str, Interval]
    """The difference by other estimators that have enough effective episodes."""
    groups: int
    ess: float
    unsupported: float
    """Actions per episode that the policy takes where practice hardly ever does."""
    imputed: float
    """The share of the logged rewards' size that the model had to fill in."""
    return_range: tuple[float, float]
    departure: float
    """The share of decisions in which the policy differs from its copy of practice."""
    drift: float = 0.0
    """Above zero if the importance ratios show that the propensities are wrong."""


def decide(found: Findings) -> tuple[Verdict, list[str]]:
    if doubts := _doubts(found):
        return "inconclusive", doubts
    side = "above" if found.difference.sign > 0 else "below"
    reason = f"The whole 95% interval of the difference from logged practice is {side} zero."
    return "better" if found.difference.sign > 0 else "worse", [reason]


def _doubts(found: Findings) -> list[str]:
    doubts, sign = [], found.difference.sign
    if found.groups < FEWEST_GROUPS:
        doubts.append(
            f"The test split is too small: it has {found.groups} independent groups, and a "
            f"verdict needs at least {FEWEST_GROUPS}. Logs of more patients or runs would help."
        )
    if found.departure < 1e-4:
        doubts.append(
            "The controller stays with logged practice: it has found no gain that the "
            "validation logs bore out. More logs, or more varied actions, might reveal one."
        )
    elif found.difference.low is None:
        doubts.append("The logs support no interval for the difference. More episodes would help.")
    elif sign == 0 and found.trusting.sign != 0:
        doubts.append(
            "The difference depends on estimates of what would follow where logs are cut or stop "
            "following the policy. More or longer logs would help, or a policy nearer to practice."
        )
    elif sign == 0:
        doubts.append(
            "The logs cannot tell the policy from logged practice: the 95% interval of the "
            "difference does not exclude zero. More episodes would narrow it."
        )
    if found.ess < FEWEST_EFFECTIVE:
        doubts.append(
            f"The estimate rests on {int(found.ess)} effective episodes, and a verdict needs "
            f"{FEWEST_EFFECTIVE}. More episodes would help, or a policy nearer to practice."
        )
    if found.unsupported > MOST_UNSUPPORTED:
        doubts.append(
            f"The policy takes {found.unsupported:.2f} actions an episode that logged practice "
            "almost never takes in that situation. Logs that try them would help, or fewer bins."
        )
    if found.drift > MOST_DRIFT:
        doubts.append(
            "The probabilities of the logged actions cannot be right: the importance ratios "
            "do not average 1. Logged propensities would help, or more episodes."
        )
    if found.imputed > MOST_IMPUTED:
        doubts.append(
            f"Missing rewards, filled in by the model, make up {found.imputed:.0%} of the total. "
            "A reward built on columns that are measured more often would help."
        )
    low, high = found.return_range
    if found.policy.value is not None and not low <= found.policy.value <= high:
        doubts.append(
            f"The estimate, {found.policy.value:.3g}, is outside the range of logged returns "
            f"({low:.3g} to {high:.3g}), so only a model vouches for it. More episodes would help."
        )
    if opposed := [name for name, rival in found.rivals.items() if rival.sign * sign < 0]:
        doubts.append(
            f"The estimators disagree: {' and '.join(opposed)} find the opposite difference. "
            "Logged propensities would help, or the columns that drove the logged choices."
        )
    return doubts
