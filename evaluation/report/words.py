"""The results in plain words."""

from typing import Any

HEADLINES = {
    "better": "The policy does better than logged practice",
    "worse": "The policy does worse than logged practice",
    "inconclusive": "These logs cannot tell whether the policy is better",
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


def span(estimate: dict[str, Any]) -> str:
    if estimate["low"] is None:
        return "no interval"
    return f"{number(estimate['low'])} to {number(estimate['high'])}"


def summary(results: dict[str, Any]) -> str:
    lines = [f"Verdict: {results['verdict']}. {HEADLINES[results['verdict']]}."]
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
    policy, test = results["policy"], results["test"]
    lines.append(
        f"By {policy['estimator']} on {test['episodes']:,} held-out episodes, "
        f"worth {policy['ess']:,.0f} after weighting."
    )
    if results["confounding"]:
        lines.append(
            f"Hidden confounding with odds ratio {results['confounding']:.2f} could undo this."
        )
    if test["reads"] > 1:
        lines.append(f"These episodes have now been evaluated {test['reads']} times.")
    return "\n".join(lines)
