"""Plots of the world model's diagnostics, for the report and for TensorBoard."""

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from evaluation.report.figures import FAINT, LOGGED, POLICY, short, style
from worldmodel.dynamics.diagnostics import Diagnostics, Response
from worldmodel.dynamics.forecasts import NOMINAL, Forecasts

MOST_PANELS, FEWEST_POINTS, OUTPUTS_PER_ACTION = 9, 10, 3


def draw(found: Diagnostics) -> dict[str, dict[str, Figure]]:
    """Each section's figures, by their descriptions."""
    sections = {
        "errors": {},
        "predictions": {},
        "outcomes": {
            f"{name}: predicted against logged": _calibration(
                name, predicted, predicted, actual, True
            )
            for name, (predicted, actual) in found.outcomes.items()
        },
        "responses": {
            f"{r.outputs[i]} against the choice of {r.column}": _response(r, i)
            for r in found.responses
            for i in _clearest(r)
        },
    }
    if forecasts := found.forecasts:
        sections["errors"] = {"Error and coverage by steps ahead": _errors(forecasts)}
        measured, parts = (
            forecasts.actual.isfinite(),
            (forecasts.ranking, forecasts.predicted, forecasts.actual),
        )
        for i in (measured.sum(0) >= FEWEST_POINTS).nonzero()[:MOST_PANELS, 0].tolist():
            name, (ranking, predicted, actual) = (
                forecasts.names[i],
                (p[measured[:, i], i] for p in parts),
            )
            figure = _calibration(name, ranking, predicted, actual, False)
            sections["predictions"][f"Predicted against measured {name}"] = figure
    return sections


def _clearest(response: Response) -> list[int]:
    """The reward, then the outputs that move most against their uncertainty."""
    clarity = (response.effect.std(0, correction=0) / response.error.mean(0)).nan_to_num(0)
    clarity[0] = torch.inf
    return clarity.argsort(descending=True, stable=True)[:OUTPUTS_PER_ACTION].tolist()


@style
def _errors(forecasts: Forecasts) -> Figure:
    figure = Figure(figsize=(6.4, 2.6), layout="constrained")
    error, coverage = figure.subplots(1, 2, width_ratios=[3, 2])
    lines = {
        "model": ("World model", POLICY),
        "linear": ("Linear model", FAINT),
        "persistence": ("No change", LOGGED),
    }
    measured = forecasts.counts > 0
    ahead = measured.nonzero()[:, 0] + 1
    for key, (label, colour) in lines.items():
        error.plot(ahead, forecasts.errors[key][measured].sqrt(), "o-", color=colour, label=label)
    error.set(xlabel="Steps ahead", ylabel="Error, in standard deviations", ylim=(0, None))
    error.legend(loc="lower right")
    coverage.plot(ahead, forecasts.coverage[measured], "o-", color=POLICY)
    coverage.axhline(NOMINAL, color=FAINT, linewidth=0.8)
    coverage.set(xlabel="Steps ahead", ylabel=f"Inside the {NOMINAL:.0%} interval", ylim=(0, 1.03))
    coverage.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (error, coverage):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


@style
def _calibration(
    name: str, ranking: Tensor, predicted: Tensor, actual: Tensor, of_mean: bool
) -> Figure:
    """The truth in each tenth of the predictions [B], with its spread or its mean's 95% margin."""
    groups = ranking.argsort().tensor_split(max(1, min(10, len(predicted) // 10)))
    x, y, spread = torch.tensor(
        [[predicted[g].mean(), actual[g].mean(), actual[g].std(correction=0)] for g in groups]
    ).T
    bar = spread * (1.96 / len(groups[0]) ** 0.5 if of_mean else 1)
    figure = Figure(figsize=(2.6, 2.5), layout="constrained")
    axes = figure.subplots()
    axes.errorbar(x, y, bar, fmt="o", color=POLICY, markersize=4, linewidth=0.8)
    axes.axline((float(y.mean()),) * 2, slope=1, color=FAINT, linewidth=0.8)
    axes.set(title=short(name), xlabel="Predicted", ylabel="Logged")
    return figure


@style
def _response(response: Response, output: int) -> Figure:
    figure = Figure(figsize=(2.6, 1.5 + 0.2 * len(response.choices)), layout="constrained")
    axes, y = figure.subplots(), range(len(response.choices))
    effect, error = response.effect[:, output], response.error[:, output]
    axes.errorbar(effect, y, xerr=2 * error, fmt="o", color=POLICY, markersize=4, linewidth=0.8)
    axes.axvline(0, color=FAINT, linewidth=0.8)
    axes.set(
        title=short(response.column),
        xlabel=short(response.outputs[output]),
        ylim=(len(y) - 0.5, -0.5),
    )
    axes.set(yticks=y, yticklabels=[short(choice) for choice in response.choices])
    axes.xaxis.set_major_locator(MaxNLocator(3))
    return figure
