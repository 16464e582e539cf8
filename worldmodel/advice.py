"""`recommend`: the policy's action after each row of a table, given the rows before it."""

import numpy as np
import polars as pl
import torch
from torch import Tensor

from worldmodel.continuous.pilot import Raw
from worldmodel.continuous.policy import ContinuousPolicy
from worldmodel.draws import sample
from worldmodel.errors import InputError
from worldmodel.logs.batches import CHUNK_ROWS, in_order
from worldmodel.logs.config import DataConfig
from worldmodel.logs.histories import Histories
from worldmodel.networks import pick
from worldmodel.policy import Policy
from worldmodel.products import products
from worldmodel.progress import track
from worldmodel.tuples import take

Advice = tuple[Tensor, Tensor, Tensor, Tensor]
"""Raw actions [N, action columns]; then [N] probability, support, and whether a rule is broken."""


@products(repeated=True)
def _drawn(policy: Policy, logs: Histories, seed: int) -> list[Advice]:
    rulebook, generator, parts = (
        policy.model.guard.rulebook,
        torch.Generator().manual_seed(seed),
        [],
    )
    for chunk in track(list(in_order(logs.episodes)), "advice", leave=False):
        raw = logs.latest[chunk.source], logs.previous[chunk.source]
        at, chances = policy.weigh(policy.model.encoder(chunk), *raw)
        action = sample(chances, generator)
        broken = pick(rulebook.deadlocked(*raw), action)
        parts.append(
            (rulebook.choices[action], pick(chances, action), pick(at.supported, action), broken)
        )
    return parts


def _steered(policy: ContinuousPolicy, logs: Histories) -> list[Advice]:
    history, parts = policy.memory(logs.episodes), []
    for rows in track(logs.episodes.source.split(CHUNK_ROWS // 4), "advice", leave=False):
        raw = Raw(logs.latest[rows], logs.previous[rows])
        found = policy.pilot(take(history, rows), ~raw.previous.isnan().any(1), raw)
        parts.append((found.values, torch.ones(len(rows)), found.supported, found.broken))
    return parts


@torch.no_grad()
def recommend(
    policy: Policy | ContinuousPolicy, logs: Histories, data: DataConfig, seed: int
) -> pl.DataFrame:
    """A row for each of the table's, in its order."""
    if isinstance(policy, Policy):
        parts, is_guarded = _drawn(policy, logs, seed), policy.model.guard.guardian is not None
    else:
        parts, is_guarded = _steered(policy, logs), policy.pilot.guardian is not None
    actions, probability, supported, broken = map(torch.cat, zip(*parts, strict=True))
    for i in (broken & logs.has_masks).nonzero()[:1, 0]:
        source, row = logs.table.place(logs.rows[i])
        raise InputError(f"{source}, row {row}: every action breaks one of the hard rules.")
    columns = policy.coder.named(actions)
    if taken := {"probability", "supported"} & {*columns, data.episode, data.time}:
        raise InputError(f"The advice needs the column name {min(taken)!r}. Rename yours.")
    advice = pl.DataFrame(columns).with_columns(
        probability=probability.numpy(),
        supported=supported.numpy() if is_guarded else pl.lit(None, pl.Boolean),
    )
    advice = advice.select(pl.when(pl.Series(logs.has_masks.numpy())).then(pl.all()))
    keys = [logs.table.raw(name) for name in (data.episode, data.time) if name is not None]
    return pl.DataFrame([*keys, *advice[np.argsort(logs.rows)]])
