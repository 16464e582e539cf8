"""What is decided from raw values, since encoding rounds and clips them: hard rules, and whether
a row holds something that training never saw."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from worldmodel.errors import InputError
from worldmodel.logs.expressions import Categories, Expression
from worldmodel.logs.schema import Schema
from worldmodel.logs.sheets import plain


class Review(NamedTuple):
    """What the raw values say about B histories."""

    lawful: Tensor | None
    """[B, A] The actions that the masks and the rules leave open. None if there are no rules."""
    familiar: Tensor
    """[B] False for a new category, a value off a scale, or a gap where training had none."""


class Rulebook:
    """Each rule is a condition on the latest values, the action, and the action before it.

    `latest` is [B, F] and `previous` [B, action columns]. Both are in the user's units, with
    categories as positions and NaN for what is unknown.
    """

    def __init__(self, schema: Schema, rules: Mapping[str, str]) -> None:
        self.schema, self.texts = schema, dict(rules)
        self.rules = {name: Expression.parse(text, f"rules.{name}") for name, text in rules.items()}
        self.places = {n: self._place(n, rule) for rule in self.rules.values() for n in rule.names}
        columns = schema.parts.double()
        for column, part in zip(schema.actions, columns, strict=True):
            if not column.is_text:
                part.copy_(torch.tensor(column.values, dtype=torch.float64)[part.long()])
        self.choices = torch.nn.functional.pad(columns.T, (0, 0, 0, 1), value=np.nan)
        """[A + 1, action columns] What `act` returns. The last row is what UNKNOWN indexes."""
        ranges = [
            [0, np.inf] if f.categories else f.levels or [-np.inf, np.inf] for f in schema.features
        ]
        low, high = torch.tensor([[r[0], r[-1]] for r in ranges], dtype=torch.float64).T
        slack = 1e-6 * (high - low).nan_to_num(posinf=0).clamp(min=1)
        self.low, self.high = low - slack, high + slack
        self.gaps = torch.tensor([feature.gaps for feature in schema.features])
        self.levels = [torch.tensor([*f.levels, np.nan], dtype=low.dtype) for f in schema.features]

    def _place(self, name: str, rule: Expression) -> int:
        """The position of a name among the features, the actions, and then the previous actions."""
        actions = [column.name for column in self.schema.controls]
        known = [*(f.name for f in self.schema.features), *actions]
        known += [f"previous_{action}" for action in actions]
        if name in known or (name := plain(name)) in (known := list(map(plain, known))):
            return known.index(name)
        raise InputError(
            f"{rule.label}: a rule is checked before acting, so it can read only observation, "
            f"context, exogenous and action columns, and previous_X for an action X. "
            f"Correct {next(n for n in rule.names if plain(n) == name)!r}."
        )

    def decode(self, obs: Tensor) -> Tensor:
        """[B, F] From encoded features, for imagined rows. Only what the rules read is filled."""
        latest = obs.double()
        for i in {i for i in self.places.values() if i < obs.shape[1]}:
            if (feature := self.schema.features[i]).levels:
                latest[:, i] = self.levels[i][obs[:, i].nan_to_num(-1).long()]
            elif not feature.categories:
                # A replayed 65 must not come back from single precision as 64.999998.
                digits = 4 - int(np.floor(np.log10(feature.std or 1)))
                latest[:, i] = (latest[:, i] * feature.std + feature.mean).round(decimals=digits)
        return latest

    def broken(self, latest: Tensor, previous: Tensor, choices: Tensor | None = None) -> Tensor:
        """[R, B, A] 1 where an action breaks a rule, and NaN where that cannot be told.

        `choices` [B, A, action columns] replaces the joint actions.
        """
        choices = self.choices[None, :-1] if choices is None else choices
        values = [*latest[:, None].unbind(-1), *choices.unbind(-1), *previous[:, None].unbind(-1)]
        actions = [list(map(str, c.values)) if c.is_text else [] for c in self.schema.actions]
        actions += [[] for _ in self.schema.levers]
        words = [*(feature.categories for feature in self.schema.features), *actions, *actions]
        columns = {
            name: Categories(values[i].masked_fill(values[i] < 0, torch.nan), words[i])
            if words[i]
            else values[i]
            for name, i in self.places.items()
        }
        shape = latest.shape[0], choices.shape[1]
        holds = torch.stack([rule(columns).double().expand(shape) for rule in self.rules.values()])
        return torch.where(holds.isnan(), torch.nan, holds != 0)

    def lawful(self, latest: Tensor, previous: Tensor, allowed: Tensor) -> Tensor:
        """[B, A] Of the `allowed` actions, those that break fewest rules."""
        return least_broken(self.broken(latest, previous), allowed) if self.rules else allowed

    def review(self, latest: Tensor, previous: Tensor, allowed: Tensor) -> Review:
        """For real histories."""
        return Review(self.lawful(latest, previous, allowed), self.familiar(latest))

    def deadlocked(self, latest: Tensor, previous: Tensor) -> Tensor:
        """[B, A] True where an action surely breaks a rule."""
        if not self.rules:
            return torch.zeros(latest.shape[0], self.schema.n_actions, dtype=torch.bool)
        return (self.broken(latest, previous) == 1).any(0)

    def refuse_deadlock(self, latest: Tensor, previous: Tensor, lawful: Tensor) -> None:
        """Raises `Deadlock` if the actions that break fewest rules [B, A] still break one."""
        if self.rules:
            broken = self.broken(latest, previous) == 1
            for row in (broken.any(0) & lawful).any(-1).nonzero()[:1, 0].tolist():
                names = [n for n, b in zip(self.rules, broken[:, row], strict=True) if b.any()]
                raise Deadlock(row, names)

    def familiar(self, latest: Tensor) -> Tensor:
        return self.usual(latest).all(-1)

    def usual(self, latest: Tensor, place: int | slice = slice(None)) -> Tensor:
        """Whether each value is like those of training, in every column or the one at `place`."""
        inside = (latest >= self.low[place]) & (latest <= self.high[place])
        return inside | latest.isnan() & self.gaps[place]


def least_broken(broken: Tensor, allowed: Tensor) -> Tensor:
    """An action that may break a rule is taken only if every other may too."""
    faults = broken.nan_to_num(2.0**-10).sum(0).masked_fill(~allowed, torch.inf)
    return faults == faults.amin(-1, keepdim=True)


class Deadlock(InputError):
    """Every action breaks a rule."""

    def __init__(self, row: int, names: list[str]) -> None:
        self.row = row
        self.problem = f"every action breaks one of the rules {', '.join(names)}."
        super().__init__(f"In the episode at position {row}, {self.problem}")
