"""Logs as the memory sees them, one split at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from worldmodel.continuous.memory import History, Memory
from worldmodel.logs.episodes import Episodes
from worldmodel.tuples import take

BLOCKS = 40
"""A series is cut into this many blocks of time, where episodes have their groups."""


class Recording(NamedTuple):
    """N decisions. Each history goes back as far as the logs do, into earlier splits too."""

    history: History
    control: Tensor
    """[N, U]"""
    acted: Tensor
    follows: Tensor
    """[N] True where the action before was recorded."""
    following: Tensor
    """[N, V] The next row's slots. NaN where it has no value, or there is none."""
    reward: Tensor
    """[N, K]"""
    cost: Tensor
    """[N, C]"""
    ends: Tensor
    left: Tensor
    """[N] How many later rows of the split follow without a break."""
    group: Tensor
    propensity: Tensor
    """[N] NaN if the table has none."""
    familiar: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, memory: Memory, episodes: Episodes, rows: Tensor, series: bool) -> "Recording":
        """For the decisions where `rows` [N] is true."""
        needed = episodes.episode[rows].unique()
        rows = rows[torch.isin(episodes.episode, needed)].nonzero()[:, 0]
        episodes, n = episodes.select(needed), len(rows)
        assert episodes.levers is not None
        assert episodes.familiar is not None
        after = memory.layout.expand(episodes.next_obs[rows])
        shown = (after.measured[:, memory.layout.column] > 0) & ~episodes.ends[rows, None]
        stops = episodes.is_last[rows] | (rows.roll(-1) != rows + 1)
        last = torch.where(stops, torch.arange(n), n).flip(0).cummin(0).values.flip(0)
        known = episodes.propensity
        return cls(
            take(memory(episodes), rows),
            memory.control(episodes.levers[rows, 1], episodes.action[rows]),
            episodes.acted[rows],
            episodes.previous_action[rows] >= 0,
            after.values.masked_fill(~shown, torch.nan),
            episodes.reward[rows],
            torch.zeros(n, 0) if episodes.cost is None else episodes.cost[rows],
            episodes.ends[rows],
            last - torch.arange(n),
            torch.arange(n) * BLOCKS // n if series else episodes.group[episodes.episode[rows]],
            torch.full((n,), torch.nan) if known is None else known[rows].float(),
            episodes.familiar[rows],
        )

    @property
    def n_rows(self) -> int:
        return len(self.acted)

    def ahead(self, row: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """[B, steps] each: the rows from these on, held at a break, and which come before it."""
        offset, left = torch.arange(steps), self.left[row, None]
        return row[:, None] + torch.minimum(offset, left), offset <= left

    def settled(self, warm_up: int) -> Tensor:
        """[N] The decisions to learn from. A cold memory's are left out, unless most are such."""
        warm = self.acted & (self.history.step >= warm_up)
        return warm if 2 * warm.sum() > self.acted.sum() else self.acted

    def starts(self, series: bool, steps: int, warm_up: int) -> Tensor:
        """The rows from which value is counted: each episode's first, or any in a series."""
        if not series:
            return (self.history.step == 0).nonzero()[:, 0]
        warm = self.settled(warm_up)
        enough = self.left >= min(steps - 1, int(self.left[warm].max()) // 2)
        return (warm & enough).nonzero()[:, 0]
