"""Counterfactual annotations: the return that an action which was not taken would have had."""

import numpy as np
import polars as pl
import torch
from torch import Tensor

from worldmodel.logs.config import DataConfig
from worldmodel.logs.files import read_table
from worldmodel.logs.schema import Schema
from worldmodel.logs.table import Table
from worldmodel.logs.timeline import Timeline

FORMULA = r"[=+\-@\t\r]"
"""A spreadsheet runs a cell that starts like this, unless an apostrophe comes first."""


def as_text(table: pl.DataFrame) -> pl.DataFrame:
    """The table, with no cell or name that a spreadsheet would run. Reading undoes it."""

    def quoted(text: pl.Series) -> pl.Series:
        is_number = text.cast(pl.Float64, strict=False).is_not_null()
        return text.zip_with(is_number, text.str.replace(f"^({FORMULA})", "'$1"))

    table = table.with_columns(quoted(c) for c in table if c.dtype == pl.String)
    return table.rename(dict(zip(table.columns, quoted(pl.Series(table.columns)), strict=True)))


def _unquoted(text: pl.Series) -> pl.Series:
    return text.str.replace(f"^'({FORMULA})", "$1")


def read_annotations(
    config: DataConfig, logs: Table, at: Timeline, schema: Schema, logged: Tensor
) -> tuple[Tensor, dict[str, int]]:
    """[N, A] The mean annotation of each decision and action, and counts of the unused rows."""
    assert config.annotations
    assert config.episode is not None
    assert config.time
    numeric = [config.time, *config.actions, "value"]
    table = read_table(config.annotations, [config.episode, *numeric], config.decimal)
    table.settle_decimal(numeric)

    ids = _unquoted(table.ids(config.episode))
    keys = pl.DataFrame({"id": ids, "time": table.time(config.time, ids, config.time_format)})
    decision_of_row = np.full(len(logs), -1)
    decision_of_row[at.acted] = np.arange(len(at.acted))
    own = logs.ids(config.episode)
    written = logs.time(config.time, own, config.time_format)
    rows = pl.DataFrame({"id": own, "time": written, "at": decision_of_row})
    rows = rows.unique(["id", "time"], keep="none")
    matched = keys.join(rows, on=["id", "time"], how="left", maintain_order="left")["at"]
    table.refuse(config.time, matched.is_null(), "matches no row of that episode in the logs.")
    table.refuse(config.time, matched < 0, "is a first row, whose action is only history.")

    columns = {}
    for column in schema.actions:
        read = (
            _unquoted(table.values(column.name, True))
            if column.is_text
            else table.doses(column.name)
        )
        problem = f"is not one of the actions: {', '.join(column.labels[:20])}."
        table.refuse(column.name, np.isnan(column.encode(read)), problem)
        columns[column.name] = read
    decision, action = torch.tensor(matched.to_numpy()), schema.encode_actions(columns)
    value = torch.tensor(table.numbers("value").to_numpy()).float()

    blank, factual = value.isnan(), action == logged[decision]
    used = ~blank & ~factual
    cell = (decision * schema.n_actions + action)[used]
    means = torch.full((len(logged) * schema.n_actions,), torch.nan)
    means.scatter_reduce_(0, cell, value[used], "mean", include_self=False)
    unused = {"left blank": int(blank.sum()), "of the logged action": int((factual & ~blank).sum())}
    return means.view(len(logged), -1), unused
