"""Whether the held-out logs show each cost within its limit, and what that does to the verdict."""

from typing import Any, Literal

from evaluation.evidence import Evidence
from evaluation.judge import assess
from evaluation.verdict import FEWEST_EFFECTIVE, FEWEST_GROUPS, MOST_IMPUTED, Findings

Status = Literal["met", "unconfirmed", "exceeded", "broken"]


def status(found: Findings, limit: float | str) -> Status:
    """By the estimate, and by its whole interval where there is enough evidence for one."""
    if isinstance(limit, str):
        if found.departure < 1e-4:
            return "met"
        (value, low, high), bar = found.difference, 0.0
    else:
        (value, low, high), bar = found.policy, limit
    enough = found.groups >= FEWEST_GROUPS and found.ess >= FEWEST_EFFECTIVE
    if enough and found.imputed <= MOST_IMPUTED and low is not None and high is not None:
        if high <= bar:
            return "met"
        if low > bar:
            return "broken"
    return "exceeded" if value is not None and value > bar else "unconfirmed"


def judge_cost(evidence: Evidence, limit: float | str, resamples: int, seed: int) -> dict[str, Any]:
    """One entry of `constraints` in `results.json`. The evidence has the cost as its reward."""
    found, figures = assess(evidence, resamples, seed)
    described = {"limit": limit, "status": status(found, limit)}
    return described | figures | {"ess": found.ess, "imputed_share": found.imputed}


def overrule(results: dict[str, Any]) -> dict[str, Any]:
    """The verdict and its reasons, given the constraints. A gain never makes up for a limit."""
    against, notes = [], []
    for name, row in results["constraints"].items():
        limit = "logged practice's" if row["limit"] == "logged" else f"{row['limit']:.3g}"
        cost, training = row["policy"]["value"], row["training"]
        if row["status"] in ("broken", "exceeded"):
            how = "is broken" if row["status"] == "broken" else "may be broken"
            against.append(
                f"The limit on {name} {how}: the cost is estimated at {cost:.3g} an "
                f"episode, and the limit is {limit}."
            )
        elif row["status"] == "unconfirmed":
            notes.append(f"The held-out logs cannot confirm that {name} is within its limit.")
        if training and not training["feasible"] and row["status"] != "met":
            against.append(
                f"Training found the limit on {name} infeasible. The nearest that it reached was "
                f"{training['reached']:.3g}, with a margin of {training['margin']:.2g} for error."
            )
    if against and results["verdict"] == "better":
        gain = "The value is above logged practice's, but that does not count outside the limits."
        return {"verdict": "inconclusive", "reasons": [*against, gain, *notes], "confounding": None}
    return {"reasons": [*results["reasons"], *against, *notes]}
