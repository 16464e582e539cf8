"""The largest logs that are taken. docs/files.md lists them."""

from worldmodel.errors import InputError
from worldmodel.logs.config import DataConfig
from worldmodel.logs.schema import Schema
from worldmodel.logs.table import Table

MOST_ACTIONS = 1024
MOST_CATEGORIES = 500
MOST_COLUMNS, MOST_LEVERS, MOST_STEPS = 2000, 32, 100_000
MOST_PREDICTED, MOST_VALUED = 128, 2000
STREAMED_CELLS = 120_000_000
"""Parquet files with more cells than this, in all, are read a column at a time."""
MOST_NUMBERS, SAMPLED_NUMBERS = 2_000_000_000, 250_000_000


def default_sample(table: Table, schema: Schema) -> int | None:
    """The decisions that the stages work on, if not all. Each takes some hundreds of numbers."""
    each = 250 + 3 * sum(f.n_codes or 1 for f in schema.features) + 10 * schema.n_actions
    is_large = table.is_streamed or len(table) * each > MOST_NUMBERS
    return SAMPLED_NUMBERS // each if is_large else None


def refuse_widths(config: DataConfig) -> None:
    levers = sum(action.is_continuous for action in config.actions.values())
    for count, most, what in (
        (len(config.roles), MOST_COLUMNS, "columns to see"),
        (levers, MOST_LEVERS, "continuous actions"),
    ):
        if count > most:
            raise InputError(
                f"data names {count:,} {what}, above the limit of {most:,}. Keep fewer."
            )


def _refuse_continuous_sizes(table: Table, schema: Schema, longest: int) -> None:
    observed, seen = (sum(f.n_codes or 1 for f in fs) for fs in (schema.observed, schema.features))
    steps = schema.horizon or (0 if schema.series else longest)
    for count, most, what, advice in (
        (observed, MOST_PREDICTED, "observed columns and categories", "Keep fewer"),
        (seen, 2 * MOST_PREDICTED, "columns and categories", "Keep fewer"),
        (steps, MOST_VALUED, "steps to count value over", "Set a shorter data.horizon"),
    ):
        if count > most:
            raise InputError(
                f"{table.source}: {count:,} {what} are above the limit of {most:,} for continuous "
                f"control. {advice}."
            )


def refuse_sizes(table: Table, config: DataConfig, schema: Schema, longest: int) -> None:
    if config.is_continuous:
        _refuse_continuous_sizes(table, schema, longest)
    elif longest > MOST_STEPS:
        raise InputError(
            f"{table.source}: an episode has {longest:,} steps, above the limit of "
            f"{MOST_STEPS:,}. For one long series, leave out data.episode."
        )
    if schema.n_actions > MOST_ACTIONS:
        sizes = " x ".join(f"{len(c.values):,} of {c.name!r}" for c in schema.actions)
        raise InputError(
            f"{table.source}: {sizes} make more than {MOST_ACTIONS:,} actions. "
            "Bin the doses, as in {bins: 5}, or use fewer action columns."
        )
    for feature in schema.features:
        if feature.n_codes > MOST_CATEGORIES:
            raise InputError(
                f"{table.source}, column {feature.name!r}: {feature.n_codes:,} categories, above "
                f"the limit of {MOST_CATEGORIES}. Merge the rare ones, or leave the column out."
            )
