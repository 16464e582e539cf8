"""What the held-out stretches paid, beside the values that were fitted on the training logs."""

from typing import NamedTuple

import torch
from torch import Tensor

from evaluation.continuous.judge import Ledger
from evaluation.continuous.stretches import Stretches
from evaluation.continuous.values import fit_values
from worldmodel.continuous.costs import Costs
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.saved import ContinuousRun
from worldmodel.logs.batches import CHUNK_ROWS
from worldmodel.tuples import take


class Case(NamedTuple):
    run: ContinuousRun
    train: Recording
    validation: Recording
    test: Recording
    costs: Costs
    discount: float


def paid_in(case: Case, logs: Recording) -> Tensor:
    """[N, 1 + C] The reward and the costs, with the model's mean where one is missing."""
    model, parts = case.run.model, []
    paid = torch.cat([logs.reward.sum(1, keepdim=True), logs.cost], 1)
    for rows in (missing := paid.isnan().any(1).nonzero()[:, 0]).split(CHUNK_ROWS):
        if len(rows):
            copies = rows.repeat(model.sizes.members)
            history, control = take(logs.history, copies), logs.control[copies]
            step = model.imagine(
                history, control, take(logs.history, copies + (logs.left[copies] > 0))
            )
            sources = history.latest, step.following, control, history.controls[..., 0]
            terms = model.terms(step.guessed, logs.ends[copies].float(), *sources)
            terms, cost = (
                guess.unflatten(0, (-1, len(rows))).mean(0)
                for guess in (terms, case.costs(step.inputs, *sources))
            )
            reward = torch.where(logs.reward[rows].isnan(), terms, logs.reward[rows]).sum(1, True)
            parts.append(
                torch.cat([reward, torch.where(logs.cost[rows].isnan(), cost, logs.cost[rows])], 1)
            )
    return paid.index_copy(0, missing, torch.cat([paid[:0], *parts]))


def ledgers_of(case: Case, at: Stretches, paid: Tensor, own: tuple[Tensor, Tensor]) -> list[Ledger]:
    model, test = case.run.model, case.test
    values = fit_values(model, case.train, paid_in(case, case.train), own[0], case.discount)
    features = model.memory.features(test.history)[at.rows]
    columns = (
        paid[at.rows],
        values.bounded(features, at.left, test.control[at.rows]),
        values.bounded(features, at.left, own[1][at.rows]),
        values.bounded(features, at.left),
    )
    rows = at.rows[at.inside]
    size = test.reward[rows].abs().nanmean(0).nan_to_num(1)
    gaps = [
        test.reward[rows].isnan().float().mean(0) @ size / size.sum().clamp(min=1e-30),
        *test.cost[rows].isnan().float().mean(0),
    ]
    return [
        Ledger._make([*(column[:, i] for column in columns), float(d), float(gap)])
        for i, (d, gap) in enumerate(zip(values.discounts, gaps, strict=True))
    ]
