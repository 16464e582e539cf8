"""Columns that give away what a policy must not know yet. Only the values are judged."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from worldmodel.errors import InputError
from worldmodel.logs import cells
from worldmodel.logs.actions import ActionColumn
from worldmodel.logs.association import (
    FEWEST,
    NEARLY_ALL,
    Column,
    both,
    coincides,
    correlation,
    explained,
    separates,
)
from worldmodel.logs.config import DataConfig
from worldmodel.logs.features import MOST_LEVELS
from worldmodel.logs.reading import Logs
from worldmodel.logs.rewards import Formula
from worldmodel.logs.sheets import plain

MOST_ROWS, FEW_LEVELS = 60_000, 5
MOSTLY, FLAG, CLOSE, SURE, EXACT = 0.6, 0.95, 0.99, 0.995, 0.999


class Suspects:
    """The decisions outside the test split, or the first of them."""

    def __init__(self, logs: Logs, config: DataConfig) -> None:
        episodes, at, self.logs, self.config = logs.episodes, logs.timeline, logs, config
        rows = logs.rows("train", "validation").nonzero()[:MOST_ROWS, 0].numpy()
        self.seen, self.acted, self.earlier = at.seen[rows], at.acted[rows], at.earlier[rows]
        own = np.searchsorted(at.offsets, rows, "right") - 1
        self.continues = rows > at.first[own]
        self.first, self.last = ~self.continues, episodes.ends.numpy()[rows]
        reward = episodes.reward.nansum(1).double()
        so_far = reward.cumsum(0)
        self.to_come = (so_far[episodes.last_rows[own]] - so_far[rows] + reward[rows]).numpy()
        self.results = {"return": np.add.reduceat(reward.numpy(), at.first)[own]}
        self.is_long = self.first.mean() < 0.5
        if config.outcome or self.is_long:
            # Without an outcome, what the last step paid stands for one.
            outcome = (episodes.reward[:, -1] if config.outcome else reward)[episodes.last_rows]
            self.results["outcome"] = outcome.masked_fill(~episodes.terminated, np.nan).numpy()[own]
        self.read = set(map(plain, config.setpoints.values()))
        """What the reward is declared to follow from, and so is no leak of it."""
        self.paid: list[NDArray] = []
        """The reward's columns that belong to the row of the action."""
        for formula in (*logs.formulas.values(), *logs.costs.values()):
            self._sort_sources(formula)
        self.is_random = episodes.propensity is None or episodes.propensity.median() < 1
        self.actions = {
            name: Column.of(column).at(np.stack([self.acted, self.earlier]))
            for name, column in logs.choices.items()
        }
        for action in self.actions.values():
            action.values[1, self.earlier < 0] = np.nan

    def _sort_sources(self, formula: Formula) -> None:
        logs, label = self.logs, formula.expression.label
        for name, source in formula.sources.items():
            is_seen = plain(source) in map(plain, self.config.roles) and not formula.is_column
            if source in logs.columns:
                # A reward that is a slowly changing observation is a reward for the state.
                is_seen |= self._lasting(Column.of(logs.columns[source].gather(self.seen))) > 0.5
            if name != source or (is_seen and label != "data.outcome"):
                self.read.add(plain(source))
            elif label == "data.reward" and plain(name) not in map(plain, self.config.actions):
                values, _ = cells.numbers(logs.table.raw(name), logs.table.decimal or ".")
                self.paid.append(values.to_numpy()[self.acted])

    def _lasting(self, column: Column) -> float:
        """How like its value one step earlier it is."""
        return correlation(
            column.values[1:][self.continues[1:]], column.values[:-1][self.continues[1:]]
        )

    def faults(self, name: str, role: str) -> Iterator[str]:
        column = Column.of(self.logs.columns[name].gather(self.seen))
        missing = Column(np.isnan(column.values).astype(float), False)
        for own in (column, missing) if 0 < missing.values.mean() < 1 else (column,):
            if not self.logs.schema.series:
                yield from self._results(name, own)
        if not column.is_text and any(coincides(column.values, paid) for paid in self.paid):
            yield "the reward of the step to come"
        for action in self.actions:
            if role != "context" and self.is_random and self._is_action(name, column, action):
                yield f"the action about to be taken, {action!r}"

    def _results(self, name: str, column: Column) -> Iterator[str]:
        x, first, last = column.values, self.first, self.last
        for what, result in self.results.items():
            kinds = np.unique(result[first & np.isfinite(result)].round(9))
            if len(kinds) == 2:
                worse = np.where(np.isnan(result), np.nan, result < kinds.mean())
                found = separates(column.at(first), worse[first])
                # A real state may decide the ending, but it varies before then too.
                is_still = len(np.unique(x[~last & np.isfinite(x)])) <= 1
                is_copy = explained(worse[last], x[last]) > NEARLY_ALL or (
                    column.is_text and separates(column.at(last), worse[last])
                )
                found = found or (is_copy and is_still and plain(name) not in self.read)
            elif plain(name) in self.read or column.is_text:
                found = False
            else:
                is_flag = len(np.unique(x[first & np.isfinite(x)])) == 2 and what == "outcome"
                found = abs(correlation(x[first], result[first])) > (FLAG if is_flag else CLOSE)
                found = found or (
                    what == "return" and self.is_long and abs(correlation(x, self.to_come)) > CLOSE
                )
            if found:
                yield f"the episode's {what}"

    def _is_action(self, name: str, column: Column, action: str) -> bool:
        """A rule maps many values to each action. A leak is a function of the action itself."""
        (taken, before), is_text = self.actions[action]
        x, is_controlled = column.values, plain(name) in self.read or len(self.logs.columns) == 1
        if not is_text and len(np.unique(taken[np.isfinite(taken)])) > FEW_LEVELS * FEW_LEVELS:
            now = correlation(x, taken)
            # Proportional control is a line too, but slopes down, or acts on what is rewarded.
            is_new = 1 - now < 0.1 * (1 - correlation(x, before))
            is_line = now > CLOSE and is_new and name in self.config.observations
            return (is_line and not is_controlled) or (np.allclose(*both(x, taken)) and now > CLOSE)
        if is_controlled or not np.isfinite(x).any():
            return False
        # Where an action is seldom changed, the one before is a fair observation.
        if explained(before, x) >= explained(taken, x):
            return False
        x, taken = both(x, taken)
        levels, count = np.unique(x, return_counts=True)
        if len(levels) < 2:
            return False
        n_choices = len(np.unique(taken))
        share = explained(taken, x)
        if share > (NEARLY_ALL if n_choices <= FEW_LEVELS or len(levels) <= n_choices else EXACT):
            return not self._is_derived(name, column)
        usual = (x == levels[count.argmax()]).astype(float)
        if len(levels) > MOST_LEVELS and not column.is_text and usual.mean() > 0.05:
            # A dose behind its bins: one value, and only that, goes with some of the choices.
            return explained(taken, usual) > NEARLY_ALL
        return len(levels) == 2 and self._forces(name, column, action)

    def _is_derived(self, name: str, column: Column) -> bool:
        """Whether it is a threshold on another column, which the rule may as well have read."""
        if len(levels := np.unique(column.values[np.isfinite(column.values)])) != 2:
            return False
        flag = np.where(np.isnan(column.values), np.nan, column.values == levels[1])
        others = (Column.of(c.gather(self.seen)) for n, c in self.logs.columns.items() if n != name)
        return any(len(np.unique(o.values)) > FEW_LEVELS and separates(o, flag) for o in others)

    def _forces(self, name: str, column: Column, action: str) -> bool:
        """Whether a flag that comes and goes by chance fixes the treatment."""
        described = next((c for c in self.logs.schema.actions if c.name == action), None)
        if not isinstance(described, ActionColumn) or described.nothing is None:
            return False
        choice = described.encode(self.logs.choices[action].gather(self.acted))
        x, treated = both(
            column.values, np.where(np.isnan(choice), np.nan, choice != described.nothing)
        )
        raised = x == x.max()
        is_sure = raised.sum() * (1 - treated.mean()) >= FEWEST and treated[raised].mean() > SURE
        # The coin of a trial decides nearly all, though some of those it picks are not available.
        is_coin = treated[~raised].mean() < 1 - SURE and explained(x, treated) > MOSTLY
        by_chance = self.is_long and self._lasting(column) < 0.2
        return bool(by_chance and (is_sure or is_coin)) and not self._is_derived(name, column)


def refuse_leaks(logs: Logs, config: DataConfig) -> None:
    suspects, allowed = Suspects(logs, config), {*config.allow_leaks, *config.masks}
    found = {
        name: fault
        for name, role in config.roles.items()
        if name not in allowed and (fault := next(suspects.faults(name, role), None))
    }
    if found:
        listed = "; ".join(f"{name!r} gives away {what}" for name, what in list(found.items())[:10])
        raise InputError(
            f"{logs.table.source}: with {config.timing} timing, column {listed}. A policy could "
            "not know that when it acts. Leave the column out, or check data.timing. If it "
            "really is known beforehand, list it in data.allow_leaks."
        )
