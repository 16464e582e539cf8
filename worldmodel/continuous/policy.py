"""The deployable policy for continuous control: raw columns in, raw actions out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from worldmodel.continuous.memory import History
from worldmodel.continuous.pilot import Decision, Pilot, Raw
from worldmodel.logs.coding import Coder
from worldmodel.logs.rulebook import Deadlock
from worldmodel.tuples import take


class ContinuousState(NamedTuple):
    """What the policy remembers of n episodes. `act` returns a new one and changes none."""

    history: History
    latest: Tensor
    """[n, F] The latest raw value of each column, for the hard rules."""
    advised: Tensor
    """[n, action columns] Raw."""
    supported: NDArray | None
    """[n] False where the logs cannot vouch for the advice, which is then logged practice's."""

    def keep(self, episodes: ArrayLike) -> "ContinuousState":
        """The state of only these episodes, given as a mask or as positions."""
        index = np.arange(len(self.advised))[np.asarray(episodes)]
        history, supported = take(self.history, torch.from_numpy(index)), self.supported
        kept = None if supported is None else supported[index]
        return ContinuousState(history, self.latest[index], self.advised[index], kept)


class ContinuousPolicy:
    """It is deterministic. `held` names the action columns that it leaves to logged practice."""

    def __init__(self, pilot: Pilot) -> None:
        self.pilot, self.schema, self.held = pilot.eval(), pilot.schema, pilot.actor.law.held
        self.memory, self.coder = pilot.model.memory, Coder(pilot.schema)

    def start(self, n: int = 1, seed: int = 0) -> ContinuousState:
        """The state of n episodes before their first observation. The seed changes nothing."""
        latest, advised = (
            torch.full((n, len(columns)), torch.nan, dtype=torch.float64)
            for columns in (self.schema.features, self.schema.controls)
        )
        return ContinuousState(self.memory.initial(n), latest, advised, None)

    def control(self, actions: Tensor) -> Tensor:
        """[B, U] From raw actions [B, action columns]."""
        mean, std = self.pilot.figures[0], self.pilot.figures[1]
        levers = ((actions[:, len(self.schema.actions) :] - mean) / std).float()
        return self.memory.control(levers, self.coder.joint(actions))

    def decide(
        self, history: History, latest: Tensor, raw: Tensor, previous: Tensor
    ) -> tuple[History, Tensor, Decision]:
        """One step on raw tensors, from the row [B, F] and the action that led to it."""
        follows = ~previous.isnan().any(-1)
        if self.schema.series:  # As in training, a missing action cuts it.
            history = history._replace(step=torch.where(follows, history.step, -1))
        history = self.memory.observe(history, self.control(previous), self.coder.encode(raw))
        latest = torch.where(raw.isnan(), latest, raw)
        return history, latest, self.pilot(history, follows, Raw(latest, previous))

    @torch.inference_mode()
    def act(
        self,
        observation: Mapping[str, Any],
        state: ContinuousState,
        taken: Mapping[str, Any] | None = None,
    ) -> tuple[dict[str, NDArray], ContinuousState]:
        """As `Policy.act`. On a running plant, give the present action as `taken` at first."""
        n = len(state.advised)
        previous = state.advised if taken is None else self.coder.read_taken(taken, n)
        raw = self.coder.read(observation, n)
        history, latest, decision = self.decide(state.history, state.latest, raw, previous)
        for row in decision.broken.nonzero()[:1, 0].tolist():
            raise Deadlock(row, list(self.pilot.rulebook.rules))
        supported = decision.supported.numpy() if self.pilot.guardian else None
        after = ContinuousState(history, latest, decision.values, supported)
        return self.coder.named(decision.values), after
