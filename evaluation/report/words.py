"""The results in plain words."""

from typing import Any

HEADLINES = {
    "better": "The policy does better than logged practice",
    "worse": "The policy does worse than logged practice",
    "inconclusive": "These logs cannot tell whether the policy is better",
}
STATUSES = {
    "met": "met",
    "unconfirmed": "not confirmed",
    "exceeded": "may be broken",
    "broken": "broken",
}
BASELINE_NAMES = {
    "random": "Random",
    "no_treatment": "No treatment",
    "best_constant": "Best constant",
}
ESTIMATOR_NAMES = {
    "capped_wdr": "Capped doubly robust",
    "wdr": "Weighted doubly robust",
    "dr": "Doubly robust",
    "wis": "Weighted importance sampling",
    "cwpdis": "Weighted per-decision",
    "c_pdis": "Counterfactual-augmented",
    "pdis": "Per-decision importance sampling",
    "is": "Importance sampling",
    "fqe": "Fitted Q evaluation",
    "model": "The world model's own",
}


def number(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:#.3g}"


def share(value: float | None) -> str:
    return "none" if value is None else f"{value:.{1 + (value < 0.01)}%}"


def headline(results: dict[str, Any]) -> str:
    """A limit that is broken, or not shown to hold, is as much the finding as the value is."""
    statuses = {row["status"] for row in results["constraints"].values()}
    if "broken" in statuses and results["verdict"] != "worse":
        return "The policy breaks a limit"
    if results["verdict"] == "better" and "unconfirmed" in statuses:
        return f"{HEADLINES['better']}, but its limits are not confirmed"
    return HEADLINES[results["verdict"]]


def span(estimate: dict[str, Any]) -> str:
    if estimate["low"] is None:
        return "no interval"
    return f"{number(estimate['low'])} to {number(estimate['high'])}"


def summary(results: dict[str, Any]) -> str:
    lines = [f"Verdict: {results['verdict']}. {headline(results)}."]
    lines += [f"  - {reason}" for reason in results["reasons"]]
    lines.append(f"{'':<18}{'value':>9}  95% interval")
    for key, label in (
        ("logged", "Logged practice"),
        ("policy", "Policy"),
        ("difference", "Difference"),
    ):
        lines.append(f"{label:<18}{number(results[key]['value']):>9}  {span(results[key])}")
    if "true_value" in results:
        lines.append(f"{'True value':<18}{number(results['true_value']):>9}")
    for name, row in results["constraints"].items():
        cost, limit = row["policy"], row["limit"]
        lines.append(
            f"{name:<18}{number(cost['value']):>9}  {span(cost)}; "
            f"limit {limit if limit == 'logged' else number(limit)}, {STATUSES[row['status']]}"
        )
    policy, test = results["policy"], results["test"]
    lines.append(
        "The policy's figures are the world model's own."
        if policy["estimator"] == "model"
        else f"By {policy['estimator']} on {test['episodes']:,} held-out episodes, "
        f"worth {int(policy['ess']):,} after weighting."
    )
    if results["confounding"]:
        lines.append(
            f"Hidden confounding with odds ratio {results['confounding']:.2f} could undo this."
        )
    if test["reads"] > 1:
        lines.append(f"These episodes have now been evaluated {test['reads']} times.")
    return "\n".join(lines)
