"""Heat maps of logged and proposed actions, by severity."""

from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from evaluation.report.figures import MOST_CHOICES, inline, short, style
from worldmodel.logs.features import Feature
from worldmodel.logs.schema import Schema

SOURCES = (("Logged", "Oranges"), ("Proposed", "Blues"))
FEWEST = 10
"""A band with fewer decisions would show single cases, and is left blank."""


class Bands(NamedTuple):
    name: str
    labels: list[str]
    band: Tensor
    """[N] Each decision's band, or -1."""

    def means(self, shares: Tensor) -> Tensor:
        """[bands, K] Of rows [N, K]."""
        member = (self.band == torch.arange(len(self.labels))[:, None]).float()
        count = member.sum(1, keepdim=True)
        return (member @ shares.float() / count).masked_fill(count < FEWEST, torch.nan)


def _thirds(values: Tensor) -> tuple[Tensor, Tensor]:
    edges = torch.tensor(
        np.nanquantile(values.nan_to_num() if values.isnan().all() else values, [1 / 3, 2 / 3])
    )
    edges = edges.to(values.dtype).unique()
    return edges, torch.bucketize(values.contiguous(), edges).masked_fill(values.isnan(), -1)


def bands(encoded: Tensor, feature: Feature) -> Bands:
    """Thirds of a numeric column [N]."""
    edges, index = _thirds(
        torch.from_numpy(feature.decode(encoded.numpy())) if not feature.categories else encoded
    )
    ends = [f"{edge:.3g}" for edge in edges]
    between = [f"{ends[0]} to {ends[-1]}"] * (len(ends) > 1)
    return Bands(feature.name, [f"up to {ends[0]}", *between, f"over {ends[-1]}"], index)


def outlook(value: Tensor) -> Bands:
    """Thirds of what logged practice is expected to earn from here on [N]."""
    edges, index = _thirds(-value)
    return Bands(
        "Outlook", ["best", "middle", "worst"] if len(edges) > 1 else ["better", "worse"], index
    )


def _heat(axes: Axes, shares: Tensor, top: float, colours: str) -> None:
    axes.pcolormesh(shares, cmap=colours, vmin=0, vmax=top)
    for (y, x), share in np.ndenumerate(shares.numpy()):
        if share >= 0.005:
            colour = "white" if share > 0.6 * top else "black"
            axes.text(
                x + 0.5,
                y + 0.5,
                f"{100 * share:.0f}",
                ha="center",
                va="center",
                color=colour,
                size=7,
            )


def _ticks(axes: Axes, across: list[str], down: list[str]) -> None:
    labels = [short(label, 16) for label in across]
    axes.set_xticks(np.arange(len(across)) + 0.5, labels, rotation=45, ha="right", size=8)
    axes.set_yticks(np.arange(len(down)) + 0.5, [short(label, 16) for label in down], size=8)


@style
def by_band(bands: Bands, logged: Tensor, policy: Tensor, name: str, labels: list[str]) -> str:
    """From each decision's shares [N, K] of one column's choices. Of many, the commonest."""
    shown = (logged + policy).sum(0).argsort(descending=True)[:MOST_CHOICES].sort().values
    both = [bands.means(shares[:, shown]) for shares in (logged, policy)]
    figure, top = Figure(figsize=(6.4, 2.5), layout="constrained"), _top(both)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, shares, (title, colours) in zip(panels, both, SOURCES, strict=True):
        _heat(axes, shares, top, colours)
        _ticks(axes, [labels[i] for i in shown], bands.labels)
        axes.set(title=f"{title}, % of decisions", xlabel=short(name))
    panels[0].set_ylabel(short(bands.name))
    return inline(figure)


def _top(both: list[Tensor]) -> float:
    return float(torch.stack(both).nan_to_num().max()) or 1.0


@style
def _grid(bands: Bands, logged: Tensor, policy: Tensor, schema: Schema) -> str:
    first, second = schema.actions
    both = [bands.means(shares).unflatten(1, schema.action_shape) for shares in (logged, policy)]
    figure, top = Figure(figsize=(6.4, 4.8), layout="constrained"), _top(both)
    rows = figure.subplots(2, len(bands.labels), sharex=True, sharey=True)
    for row, grids, (title, colours) in zip(rows, both, SOURCES, strict=True):
        for axes, grid, label in zip(row, grids, bands.labels, strict=True):
            _heat(axes, grid, top, colours)
            axes.set_title(f"{title}, %\n{short(bands.name, 12)} {label}", size=9)
    for axes in (rows[0, 0], *rows[1]):
        _ticks(axes, second.labels, first.labels)
    figure.supxlabel(short(second.name), size=10)
    figure.supylabel(short(first.name), size=10)
    return inline(figure)


def heat_maps(schema: Schema, bands: Bands, logged: Tensor, policy: Tensor) -> dict[str, str]:
    """From shares [N, A] of the joint actions. Two doses make a grid for each band."""
    if len(schema.actions) == 2 and max(schema.action_shape) <= 8:
        return {f"Both actions by {bands.name}": _grid(bands, logged, policy, schema)}
    return {
        f"{c.name} by {bands.name}": by_band(bands, logged @ own, policy @ own, c.name, c.labels)
        for c, part in zip(schema.actions[:4], schema.parts, strict=False)
        for own in [torch.nn.functional.one_hot(part).float()]
    }
