"""The tables and figures of `study paper`."""

import polars as pl
from matplotlib.figure import Figure

from worldmodel.pipeline.studies.common import spread

FIRST_FIGURE = ["wis", "cf-0", "cf-2000", "bias+2"]
ESTIMATORS = ["weighted", "counterfactual", "weighted counterfactual"]
VALUES = pl.col("value").map_elements(spread, return_dtype=pl.String)


def _values(records: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """The true value, its paired gain over no fine-tuning, and the time with shared stages."""
    gain = pl.col("value") - pl.col("two-stage")
    table = records.group_by(*keys, maintain_order=True).agg(
        "value",
        gain.mean().alias("gain"),
        (gain.std() / gain.count().sqrt()).alias("standard error"),
        (pl.col("seconds").max() / 60).alias("most minutes"),
    )
    return table.with_columns(VALUES)


def _errors(records: pl.DataFrame) -> pl.DataFrame:
    """Each estimator's standard deviation over draws and its bias, for the same policies."""
    draws = records.unpivot(ESTIMATORS, index=["policy", "value"], value_name="draws")
    return draws.group_by("policy", estimator="variable", maintain_order=True).agg(
        deviation=pl.col("draws").list.var().mean().sqrt(),
        bias=(pl.col("draws").list.mean() - pl.col("value")).mean(),
    )


def _boxes(records: pl.DataFrame, by: str, label: str) -> Figure:
    """The first seed's draws of each set-up's kind of estimator, and the true value."""
    own = pl.when(pl.col("setup") == "wis").then("weighted").otherwise("counterfactual")
    rows = records.filter(pl.col("seed") == 0).with_columns(draws=own)
    drawn = Figure(figsize=(8, 3.5), layout="constrained")
    axes = drawn.subplots()
    axes.boxplot(rows["draws"].to_list(), orientation="horizontal", tick_labels=rows[by].to_list())
    axes.plot(rows["value"], range(1, len(rows) + 1), "D", label="True value")
    axes.set(xlabel="Estimate from 2,000 held-out episodes", ylabel=label)
    axes.invert_yaxis()
    drawn.legend(loc="outside upper right")
    return drawn


def describe(
    records: pl.DataFrame, others: pl.DataFrame
) -> tuple[list[pl.DataFrame], dict[str, Figure]]:
    setup = pl.col("setup")
    base = records.filter(setup == "two-stage").select("seed", pl.col("value").alias("two-stage"))
    records = records.join(base, on="seed", maintain_order="left")
    beside = others.group_by("policy", maintain_order=True).agg("value").with_columns(VALUES)
    compared = _values(records.filter(pl.col("policy") != ""), "policy")
    theirs = records.filter(setup.is_in(FIRST_FIGURE))
    # A sweep is compared on the seeds that ran all of it.
    swept = records.filter(pl.col("seed").is_in(records.filter(policy="")["seed"].implode()))
    counts = swept.filter(setup.str.starts_with("cf-")).sort("annotations")
    biases = swept.filter(setup.str.starts_with("bias")).sort("bias")
    tables = [
        pl.concat([compared, beside], how="diagonal"),
        _values(counts, "annotations"),
        _values(biases, "bias"),
        _errors(theirs),
    ]
    figures = {
        "spread-by-setup": _boxes(theirs, "policy", ""),
        "spread-by-annotations": _boxes(counts, "annotations", "Perfect annotations"),
    }
    return tables, figures
