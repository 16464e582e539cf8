"""Where each column sits in the vectors that the networks read and write."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from worldmodel.devices import can_look
from worldmodel.logs.episodes import Episodes
from worldmodel.logs.features import Feature
from worldmodel.logs.schema import Schema
from worldmodel.memo import Memo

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
    """[G] The columns that were ever missing in training."""
    level: Tensor
    """[V] The same as `code`, with NaN for -1."""
    scales: Tensor
    """[V, numeric scales] The z-score that each slot of a scale stands for."""

    def __init__(self, features: list[Feature]) -> None:
        super().__init__()
        slots = [(i, c) for i, f in enumerate(features) for c in range(f.n_codes) or [-1]]
        column, code = torch.tensor(slots).T
        self.register_buffer("column", column, persistent=False)
        self.register_buffer("code", code, persistent=False)
        gaps = torch.tensor([f.gaps for f in features]).nonzero()[:, 0]
        self.register_buffer("gaps", gaps, persistent=False)
        self.register_buffer("level", torch.where(code < 0, torch.nan, code), persistent=False)
        self.has_codes = any(f.n_codes for f in features)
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
        values, measured = obs.nan_to_num(), (obs == obs).float()
        if self.has_codes:
            spread, is_number = obs[:, self.column], (self.code < 0).float()
            values = torch.addcmul((spread == self.level).float(), spread.nan_to_num(), is_number)
        return Row(values, measured)

    def collapse(self, row: Row) -> Tensor:
        """[B, F] The encoded columns again."""
        coded = row.values * torch.where(self.code < 0, 1, self.code)
        obs = torch.zeros_like(row.measured).index_add(1, self.column, coded)
        return obs.masked_fill(row.measured == 0, torch.nan)

    def update(self, known: Tensor, row: Row) -> Row:
        """The row with its gaps filled by the latest known values [B, V]."""
        if not len(self.gaps) and can_look(known) and row.measured.all():
            return row
        return Row(torch.lerp(known, row.values, row.measured[:, self.column]), row.measured)

    def filled(self, episodes: Episodes) -> Row:
        """Every logged row, with its gaps filled by the latest values in its episode."""
        row = self.expand(episodes.obs[:, : self.n_columns])
        if row.measured.all():
            return row
        known = row
        if episodes.opening:
            obs = episodes.obs.index_put((episodes.first_rows,), episodes.opening.latest)
            known = self.expand(obs[:, : self.n_columns])
        values = episodes.carry_forward(known.values, known.measured[:, self.column] > 0)
        return Row(values, row.measured)

    def marked(self, fresh: Tensor) -> Tensor:
        """[B, F] 1 for every column, but as given [B, G] for those that can be missing."""
        return torch.ones(fresh.shape[0], self.n_columns).index_copy(1, self.gaps, fresh.float())

    def latest(self, known: Tensor, age: Tensor, step: Tensor) -> Tensor:
        """[B, F] The latest values as encoded columns. NaN for one that was never measured."""
        return self.collapse(Row(known.detach(), self.marked(age <= step[:, None])))

    def own(self, row: Row) -> Row:
        """This layout's part of a row that has further columns."""
        return Row(row.values[:, : self.n_slots], row.measured[:, : self.n_columns])

    def inputs(self, filled: Row) -> Tensor:
        """The latest known values, then which of those that can be missing are fresh."""
        if not len(self.gaps):
            return filled.values
        return torch.cat([filled.values, filled.measured[:, self.gaps]], dim=-1)


def action_places(schema: Schema) -> Tensor:
    """[A, columns + 1] Each joint action's parts: each column's choice, then the combination."""
    joint, sizes = torch.arange(schema.n_actions), torch.tensor([0, *schema.action_shape])
    choices = (*torch.unravel_index(joint, schema.action_shape), joint)
    return torch.stack(choices, 1) + sizes.cumsum(0)


def rows_of(table: Tensor, action: Tensor) -> Tensor:
    """From a table [A + 1, size], for indices [B] or for one-hot rows [B, A] with gradients."""
    if action.is_floating_point():
        return action @ table[:-1]
    return table.index_select(0, action % len(table))


class ActionEmbedding(nn.Module):
    """A vector for each joint action: the sum of one per column and one for the combination.

    Each part is taken relative to the logged average, and shrunk towards it if seldom logged.
    """

    places: Tensor
    block: Tensor
    """[P] The action column of each part."""
    share: Tensor
    """[P] Of the training steps."""
    credit: Tensor
    """[P] From 0, for a part that was never logged, to 1."""

    def __init__(self, schema: Schema, size: int) -> None:
        super().__init__()
        block = torch.repeat_interleave(torch.tensor([*schema.action_shape, schema.n_actions]))
        self.register_buffer("places", action_places(schema), persistent=False)
        self.register_buffer("block", block, persistent=False)
        self.register_buffer("share", torch.zeros(len(block)))
        self.register_buffer("credit", torch.ones(len(block)))
        # From zero, an action has no effect until the logs show one.
        self.weight = nn.Parameter(torch.zeros(len(block), size))
        self.memo = Memo[Tensor]()

    def parts(self, action: Tensor) -> Tensor:
        """[B, P] 1 for the parts of each action [B]. UNKNOWN has none."""
        known = (action >= 0).float()[:, None].expand(-1, self.places.shape[1])
        return torch.zeros(len(action), len(self.block)).scatter_(1, self.places[action], known)

    def adapt(self, counts: Tensor) -> None:
        """From how often training took each action [A]."""
        logged = counts.float() @ self.parts(torch.arange(len(counts)))
        self.share.copy_(logged / counts.sum())
        self.credit.copy_(logged / (logged + PSEUDO_COUNT))

    def table(self) -> Tensor:
        """[A + 1, size] The last row, of zeros, is what UNKNOWN indexes."""

        def compute() -> Tensor:
            weighted = self.share[:, None] * self.weight
            usual = weighted.new_zeros(self.places.shape[1], weighted.shape[1])
            usual = usual.index_add(0, self.block, weighted).index_select(0, self.block)
            parts = nn.functional.embedding(
                self.places, self.credit[:, None] * (self.weight - usual)
            )
            return nn.functional.pad(parts.sum(1), (0, 0, 0, 1))

        return self.memo(compute, self.weight, self.share, self.credit)

    def forward(self, action: Tensor) -> Tensor:
        return rows_of(self.table(), action)
