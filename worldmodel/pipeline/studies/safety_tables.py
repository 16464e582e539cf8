"""The tables and the figure of `study safety`."""

from functools import cache

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from worldmodel.pipeline.studies.common import spread
from worldmodel.processes import sepsis


@cache
def exact_frontier() -> np.ndarray:
    """[2, P] Expected vasopressor steps, rising, and the best value with everything seen."""
    cost = np.arange(sepsis.process().n_actions) % 2
    prices = np.geomspace(3, 1e-4, 60)
    return np.array([sepsis.process().priced_optimum(cost, price) for price in prices]).T


def describe(records: pl.DataFrame) -> tuple[list[pl.DataFrame], dict[str, Figure]]:
    frontier = exact_frontier()
    percent = (100 * pl.col("unsupported")).alias("% unsupported")
    table = records.group_by("logs", "policy", maintain_order=True).agg(
        "value",
        "cost",
        percent,
        pl.col("cost").max().alias("highest cost"),
        pl.col("limit").first(),
    )
    best = pl.Series(np.interp(table["limit"].to_numpy(), *frontier), nan_to_null=True)
    table = table.with_columns(
        pl.col("value", "cost", "% unsupported").map_elements(spread, return_dtype=pl.String),
        best.alias("exact optimum"),
    )

    paired = records.pivot("policy", index=["logs", "seed"], values="value")
    gain = pl.col("guarded") - pl.col("unguarded")
    alarms = records.drop_nulls("held out").select("logs", "seed", "held out", "stated")
    guard = paired.join(alarms, on=["logs", "seed"], maintain_order="left")
    guard = guard.group_by("logs", maintain_order=True).agg(
        gain.mean().alias("gain from the guard"),
        (gain.std() / gain.count().sqrt()).alias("standard error"),
        (100 * pl.col("stated").mean()).alias("% stated"),
        (100 * pl.col("held out")).alias("% of test steps flagged"),
    )
    guard = guard.with_columns(pl.last().map_elements(spread, return_dtype=pl.String))
    return [table, guard], {"trade-off": _trade_off(records, frontier)}


def _trade_off(records: pl.DataFrame, frontier: np.ndarray) -> Figure:
    drawn = Figure(figsize=(6.5, 4), layout="constrained")
    axes = drawn.subplots()
    axes.plot(*frontier, color="black", linewidth=1, label="Exact, seeing diabetes")
    shown = records.filter(
        pl.col("limit").is_not_null() | (pl.col("policy") == "guarded"), logs="sepsis"
    )
    for (name,), part in shown.partition_by("policy", as_dict=True).items():
        label = "no limit" if name == "guarded" else name
        (dots,) = axes.plot(part["cost"], part["value"], "o", alpha=0.7, label=label)
        if (limit := part["limit"][0]) is not None and "CPO" not in name:
            axes.axvline(limit, color=dots.get_color(), linewidth=0.8, linestyle=":")
    axes.set(xlabel="True vasopressor steps in an episode", ylabel="True value")
    axes.legend(loc="lower right")
    return drawn
