"""The report on a continuous controller, and its figures."""

from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from evaluation.continuous.conduct import Exhibits
from evaluation.report import doses, figures
from evaluation.report.figures import FAINT, LOGGED, POLICY, inline, short, style
from evaluation.report.page import render
from worldmodel.continuous.effects import Response
from worldmodel.continuous.forecasts import Forecasts
from worldmodel.continuous.saved import ContinuousRun
from worldmodel.logs.actions import Lever
from worldmodel.logs.features import Feature

MOST_PANELS, BINS = 6, 8
LINES = {
    "persistence": ("No change", LOGGED),
    "linear": ("Linear ARX", FAINT),
    "model": ("World model", POLICY),
}


def render_report(
    results: dict[str, Any], run: ContinuousRun, shown: Exhibits, severity: str | None, rows: bool
) -> str:
    """With `rows`, or for a series, it draws logged values one by one."""
    schema, slots = run.model.schema, run.model.memory.features_of_slots
    pairs = [
        (name, column, response)
        for name, effect in run.effects.items()
        for column, response in effect.responses.items()
    ]
    pairs.sort(key=lambda pair: pair[2].gain is None)
    forecasts = {}
    if shown.forecasts:
        forecasts["Error by steps ahead"] = _errors(shown.forecasts)
        for i, slot in enumerate(run.model.numbers[: MOST_PANELS * (rows or schema.series)]):
            forecasts[f"Free run of {slots[slot].name}"] = _path(shown.forecasts, i, slots[slot])
    names = [f.name if not f.n_codes else None for f in slots]
    driver = names.index(severity) if severity and severity in names else 0
    bands = doses.bands(shown.latest[:, driver], slots[driver])
    levers = list(enumerate(schema.levers[:MOST_PANELS]))
    return render(
        "engineering.html",
        results,
        series=schema.series,
        responses={f"{c} after a step in {a}": _response(a, c, r) for a, c, r in pairs[:9]},
        forecasts=forecasts,
        moves={f"Levels and moves of {c.name}": _moves(shown, i, c) for i, c in levers},
        doses={f"{c.name} by {bands.name}": _doses(shown, i, c, bands) for i, c in levers},
        weights=figures.weights(shown.log_ratio, "step"),
    )


@style
def _response(action: str, column: str, response: Response) -> str:
    figure = Figure(figsize=(3.0, 2.5), layout="constrained")
    axes, steps = figure.subplots(), range(len(response.mean) + 1)
    axes.fill_between(steps, [0, *response.low], [0, *response.high], color=POLICY, alpha=0.2, lw=0)
    axes.plot(steps, [0, *response.mean], color=POLICY)
    axes.axhline(0, color=FAINT, linewidth=0.8)
    axes.set(title=short(action), xlabel="Steps after", ylabel=short(column))
    return inline(figure)


@style
def _errors(forecasts: Forecasts) -> str:
    figure = Figure(figsize=(6.4, 2.4), layout="constrained")
    axes = figure.subplots()
    for key, (label, colour) in LINES.items():
        error = forecasts.errors[key].square().nanmean((0, 2)).sqrt()
        axes.plot(range(1, len(error) + 1), error, ".-", color=colour, label=label, markersize=2)
    axes.set(xlabel="Steps ahead", ylabel="Error, in deviations", ylim=(0, None))
    figure.legend(loc="outside lower center", ncols=3)
    return inline(figure)


@style
def _path(forecasts: Forecasts, place: int, feature: Feature) -> str:
    figure = Figure(figsize=(6.4, 2.5), layout="constrained")
    axes, paths = figure.subplots(), forecasts.paths
    actual = feature.decode(paths["actual"][:, place].numpy())
    axes.plot(actual, ".", color="black", markersize=2, label="Measured")
    for key in ("linear", "model"):
        label, colour = LINES[key]
        axes.plot(feature.decode(paths[key][:, place].numpy()), color=colour, label=label, lw=1)
    axes.set(xlabel="Steps of free running", ylabel=short(feature.name))
    figure.legend(loc="outside lower center", ncols=3)
    return inline(figure)


@style
def _moves(shown: Exhibits, place: int, lever: Lever) -> str:
    figure = Figure(figsize=(6.4, 2.4), layout="constrained")
    levels, moves = figure.subplots(1, 2)
    panels = [
        (levels, (shown.logged, shown.proposed), lever.mean, short(lever.name)),
        (moves, (shown.logged_moves, shown.proposed_moves), 0.0, "Move between steps"),
    ]
    for axes, sources, offset, label in panels:
        both = [source[:, place].numpy() * lever.std + offset for source in sources]
        edges = np.histogram_bin_edges(np.concatenate(both), 24)
        for values, colour, name in zip(
            both, (LOGGED, POLICY), ("Logged", "Proposed"), strict=True
        ):
            shares = 100 * np.histogram(values, edges)[0] / max(1, len(values))
            axes.stairs(shares, edges, color=colour, label=name)
        axes.set_xlabel(label)
    levels.set_ylabel("% of steps")
    figure.legend(*levels.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return inline(figure)


def _doses(shown: Exhibits, place: int, lever: Lever, bands: doses.Bands) -> str:
    both = torch.stack([shown.taken[:, place], shown.advised[:, place]]) * lever.std + lever.mean
    edges = torch.linspace(float(both.min()), float(both.max()), BINS + 1)
    bins: Tensor = torch.nn.functional.one_hot(torch.bucketize(both, edges[1:-1]), BINS).float()
    labels = [f"{middle:.3g}" for middle in (edges[1:] + edges[:-1]) / 2]
    return doses.by_band(bands, bins[0], bins[1], lever.name, labels)
