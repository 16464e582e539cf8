"""The deployable policy: raw columns in, raw actions out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from worldmodel.dynamics.encoder import State
from worldmodel.dynamics.model import WorldModel
from worldmodel.errors import InputError
from worldmodel.logs import cells
from worldmodel.logs.episodes import UNKNOWN
from worldmodel.networks import pick, sample, take
from worldmodel.rule import Rule
from worldmodel.simulator import Simulator


@dataclass(frozen=True)
class PolicyState:
    """What the policy remembers of n episodes. `act` returns a new one and changes none."""

    history: State
    advised: Tensor
    """[n] The latest advice, as joint indices."""
    probabilities: Tensor
    """[n, A] The distribution that it was drawn from."""
    random_state: Tensor
    latest: Tensor
    """[n, F] The latest raw value of each column, for the hard rules."""
    supported_actions: Tensor | None
    """[n, A] The actions that the logs support after this history. None without a guard."""

    @property
    def supported(self) -> NDArray | None:
        """[n] False where the logs cannot vouch for the advice, which is then logged practice's."""
        if self.supported_actions is None:
            return None
        return pick(self.supported_actions, self.advised).numpy()

    def keep(self, episodes: ArrayLike) -> "PolicyState":
        """The state of only these episodes, given as a mask or as positions."""
        index = torch.from_numpy(np.arange(len(self.advised))[np.asarray(episodes)])
        return PolicyState(
            take(self.history, index),
            self.advised[index],
            self.probabilities[index],
            self.random_state,
            self.latest[index],
            None if self.supported_actions is None else self.supported_actions[index],
        )


class Policy:
    """Draws each action from the distribution that `evaluate` judged."""

    def __init__(self, model: WorldModel, rule: Rule) -> None:
        self.model, self.rule, self.schema = model.eval(), rule, model.schema
        self._simulator = Simulator(model)

    def start(self, n: int = 1, seed: int = 0) -> PolicyState:
        """The state of n episodes before their first observation."""
        return PolicyState(
            self._simulator.initial(n),
            torch.full((n,), UNKNOWN),
            torch.zeros(n, self.schema.n_actions),
            torch.Generator().manual_seed(seed).get_state(),
            torch.full((n, len(self.schema.features)), torch.nan, dtype=torch.float64),
            None,
        )

    @torch.no_grad()
    def act(
        self,
        observation: Mapping[str, Any],
        state: PolicyState,
        taken: Mapping[str, Any] | None = None,
    ) -> tuple[dict[str, NDArray], PolicyState]:
        """The next action of each episode, and the state to pass to the next call.

        Args:
            observation: n raw values for each observation, context and exogenous column.
                None or NaN is a value that was not measured.
            state: From `start`, or from the call before.
            taken: n raw values for each action column, if what was done since the last call
                was not the advice. On the first call, the action that was already running.
        """
        n = len(state.advised)
        features = self.schema.features
        columns = {f.name: _column(observation, f.name, n, bool(f.categories)) for f in features}
        obs = self.schema.encode(columns)
        if self.schema.allowed:
            self._refuse_bad_masks(columns, obs)
        rulebook, guardian = self.model.guard
        previous, doses = state.advised, rulebook.choices[state.advised]
        if taken is not None:
            done = self._read_taken(taken, n)
            previous, doses = self.schema.encode_actions(done), rulebook.read_actions(done)
        history = self._simulator.observe(state.history, previous, obs)
        raw = rulebook.read(columns)
        latest = torch.where(raw.isnan(), state.latest, raw)

        at = self.model.situation(
            history, rulebook.review(latest, doses, self.model.allowed(history))
        )
        # No gain was planned or evaluated past the horizon, so practice takes over there.
        planned = history.step < (self.schema.horizon or torch.inf)
        probabilities = torch.where(planned[:, None], self.rule(at), at.within_rules(at.practice))
        generator = torch.Generator().set_state(state.random_state)
        action = sample(probabilities, generator)
        supported = None if guardian is None else at.supported
        after = PolicyState(
            history, action, probabilities, generator.get_state(), latest, supported
        )
        return self.schema.decode_actions(action), after

    def _refuse_bad_masks(self, columns: dict[str, pl.Series], obs: Tensor) -> None:
        for name in (n for names in self.schema.allowed.values() for n in names if n):
            if not np.isin(columns[name].to_numpy(), [0, 1]).all():
                raise InputError(f"{name!r} says which actions are allowed. Give true or false.")
        if not self.schema.open_actions(obs).any(-1).all():
            raise InputError("The masks leave an episode with no allowed action.")

    def _read_taken(self, taken: Mapping[str, Any], n: int) -> dict[str, pl.Series]:
        columns = {c.name: _column(taken, c.name, n, c.is_text) for c in self.schema.actions}
        for column in self.schema.actions:
            given = columns[column.name]
            if len(strange := given.filter(np.isnan(column.encode(given))).drop_nulls()):
                known = ", ".join(column.labels[:20])
                raise InputError(f"{column.name!r}: {strange[0]!r} is not an action. Use {known}.")
        return columns


def _column(columns: Mapping[str, Any], name: str, n: int, is_text: bool) -> pl.Series:
    if name not in columns:
        raise InputError(f"The column {name!r} is missing. Give None where it was not measured.")
    raw = cells.to_series(name, columns[name])
    if len(raw) != n or raw.dtype.is_nested():
        raise InputError(f"{name!r} needs one value for each of the state's {n} episodes.")
    if is_text:
        return cells.text(raw)
    values, bad = cells.numbers(raw)
    if bad.any():
        raise InputError(f"{name!r}: {raw.filter(bad)[0]!r} is not a finite number.")
    return values
