"""Annotations as the evaluation reads them, and as examples for the doubly robust model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from evaluation.fqe import Examples
from worldmodel.beliefs import Beliefs


@dataclass(frozen=True)
class Notes:
    values: Tensor
    """[rows, A] For each decision of the table. NaN where there is no annotation."""
    follow_logged: bool
    """Whether they describe logged practice after the annotated action, not the target policy."""
    impute: bool = False
    trusted: bool = False
    """Whether C-PDIS gives the verdict, which any bias in them then reaches."""

    def at(self, logs: Beliefs, q: Tensor, logged_q: Tensor) -> Tensor:
        """[N, A] As the target policy's returns, given both policies' values [N + E, A]."""
        values = self.values[logs.episodes.source]
        return values + (q - logged_q)[: len(values)] if self.follow_logged else values


def as_examples(
    notes: Notes, logs: Beliefs, policy: Tensor, q: Tensor, logged_q: Tensor
) -> Examples:
    """Annotations as extra targets for Q (Mandyam et al., 2026), where they cannot bias DR.

    Their mean disagreement with the logs is removed. They weigh less the noisier they are.
    """
    episodes, values = logs.episodes, notes.at(logs, q, logged_q)
    row, action = values.isfinite().nonzero().T
    target = values[row, action]
    disagreement = target - q[row, action]
    noise = (logs.targets(q, policy, trace=0.0) - logs.logged(q))[episodes.acted].square().mean()
    scatter = (disagreement - disagreement.mean()).square().mean()
    precision = (noise / scatter).nan_to_num(1).clamp(max=2)
    weight = precision * (0.05 + policy[row, action])
    return Examples(row, action, (target - disagreement.mean())[:, None], weight)


def imputed(values: Tensor, logs: Beliefs) -> Tensor:
    """Fill each gap with the mean annotation of the same cell, step and action, if it has one."""
    episodes = logs.episodes
    key = logs.situation.cell[: len(values)] * (episodes.step.max() + 1) + episodes.step
    distinct, kind = key.unique(return_inverse=True)
    total, count = (
        values.new_zeros(len(distinct), values.shape[1]).index_add(0, kind, part)
        for part in (values.nan_to_num(), values.isfinite().to(values.dtype))
    )
    filled = torch.where(values.isnan(), (total / count)[kind], values)
    return filled.scatter(1, episodes.action.clamp(min=0)[:, None], torch.nan)
