"""Logged decisions as flat tensors with episode offsets: the one data type of every stage."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from worldmodel.logs.store import Store
from worldmodel.tuples import take

UNKNOWN = -1
"""The index of an action that was not recorded."""
BY_ROW = ("action", "reward", "source", "propensity", "cost", "lawful", "familiar", "levers")


def offsets_of(lengths: Tensor) -> Tensor:
    """Where each run of the given lengths starts, followed by the total."""
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


class Opening(NamedTuple):
    """Where E pieces of episodes stand at their first rows."""

    step: Tensor
    latest: Tensor
    """[E, F] NaN for a column that was never measured."""
    age: Tensor
    """[E, G] Of the columns that can be missing."""


@dataclass(frozen=True)
class Episodes:
    """N decisions in E episodes. Row i is (seen, action, reward); timing is already applied."""

    offsets: Tensor
    """[E + 1] Episode e holds rows offsets[e] to offsets[e + 1]."""
    obs: Tensor
    """[N, F] Encoded by the schema. NaN is a value that was not measured."""
    action: Tensor
    """[N] Index of the joint action, or UNKNOWN."""
    reward: Tensor
    """[N, K] The reward's additive terms. NaN is a term that is not known."""
    earlier_action: Tensor
    """[E] The action applied before the first decision, or UNKNOWN."""
    final_obs: Tensor
    """[E, F] The observation after the last decision, where `has_final`."""
    has_final: Tensor
    """[E]"""
    terminated: Tensor
    """[E] True where the episode really ended, False where its log was cut."""
    group: Tensor
    """[E] Episodes of one group are not independent."""
    source: Tensor
    """[N] Each row's place among all the table's decisions."""
    propensity: Tensor | None = None
    """[N] Logged probability of the logged action."""
    cost: Tensor | None = None
    """[N, C] The cost of each constraint. NaN where it is not known."""
    lawful: Tensor | None = None
    """[N, A] What the masks and any hard rules leave a policy. Practice may have done otherwise."""
    familiar: Tensor | None = None
    """[N] False where the latest raw values hold something that training never saw."""
    levers: Tensor | None = None
    """[N, 2, D] The continuous actions before and at each decision, as z-scores or NaN."""
    store: Store | None = None
    """It holds `obs`, if that is not in memory."""
    opening: Opening | None = None
    """If these are pieces of longer episodes."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def n_rows(self) -> int:
        return len(self.action)

    @cached_property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    @cached_property
    def episode(self) -> Tensor:
        """[N] The episode of each row."""
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def step(self) -> Tensor:
        """[N] Position within the episode, from 0."""
        return torch.arange(self.n_rows) - self.offsets[self.episode]

    @property
    def first_rows(self) -> Tensor:
        return self.offsets[:-1]

    @property
    def last_rows(self) -> Tensor:
        return self.offsets[1:] - 1

    @cached_property
    def is_last(self) -> Tensor:
        return torch.zeros(self.n_rows, dtype=torch.bool).index_fill_(0, self.last_rows, True)

    @cached_property
    def ends(self) -> Tensor:
        """[N] True on the last row of an episode that really ended."""
        return self.is_last.index_put((self.last_rows,), self.terminated)

    @cached_property
    def acted(self) -> Tensor:
        """[N] True where the action was recorded."""
        return self.action != UNKNOWN

    @property
    def previous_action(self) -> Tensor:
        return self.action.roll(1).index_put((self.first_rows,), self.earlier_action)

    @property
    def next_obs(self) -> Tensor:
        return self.obs.roll(-1, 0).index_put((self.last_rows,), self.final_obs)

    @property
    def has_next(self) -> Tensor:
        return (~self.is_last).index_put((self.last_rows,), self.has_final)

    def select(self, index: Tensor) -> "Episodes":
        """The episodes with these indices, in this order."""
        offsets = offsets_of(self.lengths[index])
        shift = torch.repeat_interleave(self.offsets[index] - offsets[:-1], offsets.diff())
        return replace(
            self._with_rows(torch.arange(len(shift)) + shift, offsets),
            earlier_action=self.earlier_action[index],
            final_obs=self.final_obs[index],
            has_final=self.has_final[index],
            terminated=self.terminated[index],
            group=self.group[index],
            opening=self.opening and take(self.opening, index),
        )

    def numbered(self) -> "Episodes":
        """With each row's own index as its source."""
        return replace(self, source=torch.arange(self.n_rows))

    def within(self, horizon: Tensor | int | None) -> "Episodes":
        """Each episode's first `horizon` decisions, or its own [E]. Longer ones become cut ones."""
        if horizon is None or not (longer := self.lengths > horizon).any():
            return self
        lengths = self.lengths.clamp(max=horizon)
        following = self.seen_at(torch.minimum(self.first_rows + horizon, self.last_rows))
        return replace(
            self._with_rows(
                (self.step < lengths[self.episode]).nonzero()[:, 0], offsets_of(lengths)
            ),
            final_obs=torch.where(longer[:, None], following, self.final_obs),
            has_final=self.has_final | longer,
            terminated=self.terminated & ~longer,
        )

    def seen_at(self, rows: Tensor) -> Tensor:
        return self.store.gather(rows) if self.store else self.obs.index_select(0, rows)

    def _with_rows(self, rows: Tensor, offsets: Tensor) -> "Episodes":
        parts = {name: part for name in BY_ROW if (part := getattr(self, name)) is not None}
        return replace(
            self,
            offsets=offsets,
            obs=self.seen_at(rows),
            store=None,
            **{name: part.index_select(0, rows) for name, part in parts.items()},
        )

    def total(self, values: Tensor) -> Tensor:
        """[N] to [E]: the sum over each episode."""
        return values.new_zeros(len(self)).index_add(0, self.episode, values)

    def accumulate(self, values: Tensor, carry: Tensor | float) -> Tensor:
        """Solve x[t] = values[t] + carry[t] * x[t + 1] backwards within each episode.

        With rewards and the discount this is the return from each row. The reach doubles in
        each pass, so an episode of T steps takes log2(T) passes.
        """
        factor = torch.where(self.is_last, 0.0, torch.ones_like(values) * carry)
        for power in range((int(self.lengths.max()) - 1).bit_length()):
            values = values + factor * values.roll(-(2**power))
            factor = factor * factor.roll(-(2**power))
        return values

    def latest(self, values: Tensor) -> Tensor:
        """[N, C]: the episode's latest value that is not NaN; NaN before the first."""
        present = ~values.isnan()
        never = self.carry_forward(present.float(), present) == 0
        return self.carry_forward(values, present).masked_fill(never, torch.nan)

    def ages(self, fresh: Tensor) -> Tensor:
        """[N, G]: the steps since each column was `fresh`, counting from before the first row."""
        count = self.step[:, None] + 1.0
        last = self.carry_forward(count.expand_as(fresh), fresh)
        if self.opening:
            last = torch.where(last > 0, last, 1 - self.opening.age[self.episode])
        return count - last

    def carry_forward(self, values: Tensor, present: Tensor) -> Tensor:
        """[N, C]: the episode's latest present value in each column; zero before the first."""
        if present.all():
            return values
        usable = present | (self.step == 0)[:, None]
        latest = torch.where(usable, torch.arange(self.n_rows)[:, None], 0).cummax(0).values
        return torch.where(present, values, 0.0).gather(0, latest)
