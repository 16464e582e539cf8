"""Where each column sits in the vectors that the networks read and write."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from worldmodel.logs.episodes import Episodes
from worldmodel.logs.schema import Feature, Schema

PSEUDO_COUNT = 100
"""An action that was logged this often has its effect halved."""


class Row(NamedTuple):
    """Observations in the form that gradients can pass through."""

    values: Tensor
    """[B, V] A z-score for each continuous column, one slot per code for the rest; 0 if missing."""
    measured: Tensor
    """[B, F] 1 where the column has a value."""


class Layout(nn.Module):
    """Expands F columns into V slots, in column order."""

    column: Tensor
    """[V] The column of each slot."""
    code: Tensor
    """[V] The code that a slot stands for, or -1 for a continuous one."""
    gaps: Tensor
    """[F] True for the columns that were ever missing in training."""
    scales: Tensor
    """[V, numeric scales] The z-score that each slot of a scale stands for."""

    def __init__(self, features: list[Feature]) -> None:
        super().__init__()
        slots = [(i, c) for i, f in enumerate(features) for c in range(f.n_codes) or [-1]]
        column, code = torch.tensor(slots).T
        self.register_buffer("column", column, persistent=False)
        self.register_buffer("code", code, persistent=False)
        self.register_buffer("gaps", torch.tensor([f.gaps for f in features]), persistent=False)
        self.n_columns, self.n_slots = len(features), len(slots)
        self.n_inputs = self.n_slots + sum(f.gaps for f in features)
        scores = [
            (features[i].levels[c] - features[i].mean) / (features[i].std or 1)
            if features[i].levels
            else 0.0
            for i, c in slots
        ]
        is_scale = torch.tensor([bool(f.levels) for f in features])
        scales = torch.tensor(scores).clamp(-3, 3)[:, None] * (
            column[:, None] == is_scale.nonzero().T
        )
        self.register_buffer("scales", scales, persistent=False)

    def expand(self, obs: Tensor) -> Row:
        """From encoded columns [B, F]."""
        spread = obs[:, self.column]
        values = torch.where(self.code < 0, spread.nan_to_num(), spread == self.code)
        return Row(values, (~obs.isnan()).float())

    def collapse(self, row: Row) -> Tensor:
        """[B, F] The encoded columns again."""
        coded = row.values * torch.where(self.code < 0, 1, self.code)
        obs = torch.zeros_like(row.measured).index_add(1, self.column, coded)
        return obs.masked_fill(row.measured == 0, torch.nan)

    def update(self, known: Tensor, row: Row) -> Row:
        """The row with its gaps filled by the latest known values [B, V]."""
        if (
            self.n_inputs == self.n_slots
            and not torch.compiler.is_exporting()
            and row.measured.all()
        ):
            return row
        return Row(torch.lerp(known, row.values, row.measured[:, self.column]), row.measured)

    def filled(self, episodes: Episodes) -> Row:
        """Every logged row, with its gaps filled by the latest values in its episode."""
        row = self.expand(episodes.obs[:, : self.n_columns])
        known = episodes.carry_forward(row.values, row.measured[:, self.column] > 0)
        return Row(known, row.measured)

    def own(self, row: Row) -> Row:
        """This layout's part of a row that has further columns."""
        return Row(row.values[:, : self.n_slots], row.measured[:, : self.n_columns])

    def inputs(self, filled: Row) -> Tensor:
        """The latest known values, then which of those that can be missing are fresh."""
        return torch.cat([filled.values, filled.measured[:, self.gaps]], dim=-1)


def action_parts(schema: Schema) -> Tensor:
    """[A, P] Each joint action as the one-hot of each column's choice, then of the combination."""
    joint = torch.arange(schema.n_actions)
    choices = (*torch.unravel_index(joint, schema.action_shape), joint)
    return torch.cat([nn.functional.one_hot(choice) for choice in choices], dim=1).float()


class ActionEmbedding(nn.Module):
    """A vector for each joint action: the sum of one per column and one for the combination.

    Each part is taken relative to the logged average, and shrunk towards it if seldom logged.
    """

    parts: Tensor
    block: Tensor
    """[P] The action column of each part."""
    share: Tensor
    """[P] Of the training steps."""
    credit: Tensor
    """[P] From 0, for a part that was never logged, to 1."""

    def __init__(self, schema: Schema, size: int) -> None:
        super().__init__()
        parts, sizes = action_parts(schema), torch.tensor([*schema.action_shape, schema.n_actions])
        # The extra row of zeros is what UNKNOWN (-1) indexes.
        self.register_buffer("parts", nn.functional.pad(parts, (0, 0, 0, 1)), persistent=False)
        self.register_buffer("block", torch.repeat_interleave(sizes), persistent=False)
        self.register_buffer("share", torch.zeros(parts.shape[1]))
        self.register_buffer("credit", torch.ones(parts.shape[1]))
        # From zero, an action has no effect until the logs show one.
        self.weight = nn.Parameter(torch.zeros(parts.shape[1], size))

    def adapt(self, counts: Tensor) -> None:
        """From how often training took each action [A]."""
        logged = counts.float() @ self.parts[:-1]
        self.share.copy_(logged / counts.sum())
        self.credit.copy_(logged / (logged + PSEUDO_COUNT))

    def forward(self, action: Tensor) -> Tensor:
        """From indices [B], or from one-hot rows [B, A] that carry gradients."""
        weighted = self.share[:, None] * self.weight
        usual = torch.zeros_like(weighted).index_add(0, self.block, weighted)[self.block]
        table = self.parts @ (self.credit[:, None] * (self.weight - usual))
        if action.is_floating_point():
            return action @ table[:-1]
        return table.index_select(0, action % len(table))
