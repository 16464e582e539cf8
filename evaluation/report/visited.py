"""The states that the policy visits in the model, against those in the logs."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from evaluation.conduct import Steps
from evaluation.report.figures import FAINT, LOGGED, POLICY, inline, short, style
from worldmodel.logs.features import Feature
from worldmodel.logs.schema import Schema

MOST_PANELS, MOST_CATEGORIES, BINS = 6, 12, 16
LINES = {
    "logged": ("Logged", LOGGED),
    "model_practice": ("Practice, in the model", FAINT),
    "model_policy": ("Policy, in the model", POLICY),
}


def _shares(feature: Feature, columns: list[NDArray]) -> tuple[NDArray, NDArray]:
    """The middle of each bin, and the share [sources, bins] of the encoded values in it."""
    columns = [column[np.isfinite(column)] for column in columns]
    edges = np.arange(feature.n_codes + 1) - 0.5
    if not feature.n_codes:
        # The end bins take in the tails, so that no single extreme value shows.
        ends = np.concatenate(
            [np.quantile(c, [0.01, 0.99]) for c in columns if len(c)] or [np.zeros(1)]
        )
        edges = np.histogram_bin_edges(ends, BINS)
    counts = np.stack([np.histogram(c.clip(edges[0], edges[-1]), edges)[0] for c in columns])
    return (edges[1:] + edges[:-1]) / 2, counts / counts.sum(1, keepdims=True).clip(min=1)


@style
def visited(schema: Schema, steps: dict[str, Steps]) -> dict[str, str]:
    """A histogram for each of the observed columns that the policy shifts most."""
    found = {
        i: _shares(feature, [steps[name].latest[:, i].numpy() for name in LINES])
        for i, feature in enumerate(schema.observed)
        if feature.n_codes <= MOST_CATEGORIES
    }
    shift = {i: np.abs(shares[2] - shares[1]).sum() for i, (_, shares) in found.items()}
    drawn = {}
    for i in sorted(found, key=shift.__getitem__, reverse=True)[:MOST_PANELS]:
        feature, (middles, shares) = schema.observed[i], found[i]
        figure = Figure(figsize=(2.6, 2.8), layout="constrained")
        axes = figure.subplots()
        x = middles if feature.categories else feature.decode(middles)
        for share, (label, colour) in zip(shares, LINES.values(), strict=True):
            axes.plot(x, share, "o-" if feature.n_codes else "-", color=colour, label=label, ms=3)
        if feature.categories:
            axes.set_xticks(x, [short(c, 12) for c in feature.categories], rotation=45, ha="right")
        else:
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=bool(feature.levels)))
        axes.set(title=short(feature.name), ylim=(0, None))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        figure.legend(loc="outside lower center", fontsize=8)
        drawn[feature.name] = inline(figure)
    return drawn
