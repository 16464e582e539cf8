"""What the rulebook says of each logged decision, from the table's raw values."""

from collections.abc import Mapping

import polars as pl
import torch
from torch import Tensor

from worldmodel.errors import InputError
from worldmodel.logs.batches import in_order
from worldmodel.logs.episodes import Episodes
from worldmodel.logs.rulebook import Deadlock, Rulebook
from worldmodel.logs.table import Table
from worldmodel.logs.timeline import Timeline


def familiar(
    rulebook: Rulebook, columns: Mapping[str, pl.Series], episodes: Episodes, at: Timeline
) -> Tensor:
    """[N]"""
    found = torch.ones(episodes.n_rows, dtype=torch.bool)
    for i, feature in enumerate(rulebook.schema.features):
        # Any number is a usual one, and so is a gap where training had them.
        if feature.n_codes or (not feature.gaps and columns[feature.name].has_nulls()):
            raw = torch.from_numpy(feature.raw(columns[feature.name])[at.seen, None].astype(float))
            if not rulebook.usual(raw, i).all():
                found &= rulebook.usual(episodes.latest(raw), i)[:, 0]
    return found


def lawful(
    rulebook: Rulebook,
    columns: Mapping[str, pl.Series],
    episodes: Episodes,
    table: Table,
    at: Timeline,
) -> Tensor | None:
    """[N, A] None without rules. Those on continuous actions are met by a search, when acting."""
    if not rulebook.rules or episodes.levers is not None:
        return None
    schema = rulebook.schema
    read = {
        i: torch.from_numpy(feature.raw(columns[feature.name])[at.seen].astype(float))
        for i, feature in enumerate(schema.features)
        if i in rulebook.places.values()
    }
    found = torch.empty(episodes.n_rows, schema.n_actions, dtype=torch.bool)
    for chunk in in_order(episodes):
        latest, doses = chunk.obs.double(), rulebook.choices[chunk.previous_action]
        for i, raw in read.items():
            latest[:, i] = chunk.latest(raw[chunk.source, None])[:, 0]
        found[chunk.source] = own = rulebook.lawful(latest, doses, schema.open_actions(chunk.obs))
        try:
            rulebook.refuse_deadlock(latest, doses, own)
        except Deadlock as error:
            source, row = table.place(at.acted[chunk.source[error.row]])
            advice = "Add an exception to one of them, so that some action is always left."
            raise InputError(f"{source}, row {row}: {error.problem} {advice}") from None
    return found
