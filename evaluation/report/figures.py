"""The report's figures, as images that a page can hold inline. They show means, never rows."""

import base64
import io
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from evaluation.report.words import ESTIMATOR_NAMES

POLICY, LOGGED, FAINT = "#1f6fb2", "#c56a12", "#7d8590"
MOST_CHOICES = 12
style = matplotlib.rc_context(
    {
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 10,
        "font.size": 10,
        "legend.frameon": False,
        "svg.hashsalt": "worldmodel",
        "text.parse_math": False,
    }
)


@style
def inline(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def short(text: str, most: int = 28) -> str:
    return text if len(text) <= most else text[: most - 1] + "\u2026"


@style
def values(results: dict[str, Any]) -> str:
    """Logged practice and the main estimators. Intervals far wider than the rest run off."""
    names = list(dict.fromkeys([results["policy"]["estimator"], "wis", "c_pdis", "wdr"]))[:3]
    shown = {ESTIMATOR_NAMES[name]: results["estimates"][name] for name in names}
    rows = {"Logged practice": results["logged"], **shown}
    figure = Figure(figsize=(6.4, 2.3), layout="constrained")
    axes = figure.subplots()
    for y, (row, colour) in enumerate(
        zip(rows.values(), (LOGGED, POLICY, FAINT, FAINT), strict=True)
    ):
        if row["low"] is not None:
            axes.plot([row["low"], row["high"]], [y, y], color=colour, linewidth=2)
        if row["value"] is not None:
            axes.plot(row["value"], y, "o", color=colour)
    axes.axvline(results["logged"]["value"], color=LOGGED, linewidth=0.8, linestyle=":")
    if "true_value" in results:
        axes.axvline(results["true_value"], color="black", linewidth=0.8, label="True value")
        axes.legend(loc="upper right")
    main = [results[k][end] for k in ("logged", "policy") for end in ("low", "high", "value")]
    low, high = (pick(x for x in main if x is not None) for pick in (min, max))
    if high > low:
        left, right = axes.get_xlim()
        axes.set_xlim(max(left, low - 2 * (high - low)), min(right, high + 2 * (high - low)))
    axes.set(yticks=range(len(rows)), yticklabels=list(rows), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlabel("Value of an episode, with 95% interval")
    return inline(figure)


@style
def choices(name: str, labels: list[str], logged: Tensor, policy: Tensor) -> str:
    """How often each choice in one action column is made. Of many, those that differ most."""
    shown = (policy - logged).abs().argsort(descending=True)[:MOST_CHOICES].sort().values
    figure = Figure(figsize=(3.4, 1.3 + 0.32 * len(shown)), layout="constrained")
    axes, y = figure.subplots(), np.arange(len(shown))
    axes.barh(y - 0.2, logged[shown].numpy(), 0.4, color=LOGGED, label="Logged")
    axes.barh(y + 0.2, policy[shown].numpy(), 0.4, color=POLICY, label="Policy")
    axes.set(title=short(name), yticks=y, yticklabels=[short(labels[i]) for i in shown])
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(loc="outside lower center", ncols=2)
    return inline(figure)


@style
def weights(log_weight: Tensor, unit: str) -> str:
    """The share of these units at each weight, and the share of all the weight that they hold."""
    relative = (log_weight.softmax(0) * len(log_weight)).nan_to_num()
    edges = torch.tensor([0.01, 0.1, 0.5, 2, 10, 100], dtype=relative.dtype)
    band, x = torch.bucketize(relative, edges), np.arange(len(edges) + 1)
    figure = Figure(figsize=(6.4, 2.3), layout="constrained")
    axes = figure.subplots()
    for shift, counted, colour, label in (
        (-0.2, None, LOGGED, f"Of the {unit}s"),
        (0.2, relative, POLICY, "Of the weight"),
    ):
        axes.bar(
            x + shift,
            band.bincount(counted, len(x)).numpy() / len(band),
            0.4,
            color=colour,
            label=label,
        )
    axes.set_xticks(x[:-1] + 0.5, [f"{edge:g}" for edge in edges])
    axes.set_xlabel("Weight, over the mean weight")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend()
    return inline(figure)


@style
def calibration(bins: dict[str, list[float]]) -> str:
    """How often actions were taken, against their estimated probability, with 95% margins."""
    predicted, observed, count = (np.array(bins[key]) for key in ("predicted", "observed", "count"))
    figure = Figure(figsize=(3.6, 3.2), layout="constrained")
    axes = figure.subplots()
    margin = 1.96 * np.sqrt(predicted * (1 - predicted) / count)
    axes.errorbar(predicted, observed, margin, fmt="o", color=LOGGED, markersize=4, linewidth=0.8)
    axes.plot([0, 1], [0, 1], color=FAINT, linewidth=0.8)
    axes.set(xlabel="Estimated probability", ylabel="Share taken", ylim=(-0.03, 1.03))
    return inline(figure)
