"""The deployable policy: raw columns in, raw actions out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from worldmodel.draws import sample
from worldmodel.dynamics.encoder import State
from worldmodel.dynamics.model import WorldModel
from worldmodel.logs.coding import Coder
from worldmodel.logs.episodes import UNKNOWN
from worldmodel.networks import Situation, pick
from worldmodel.rule import Rule
from worldmodel.simulator import Simulator
from worldmodel.tuples import take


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
        self._simulator, self.coder = Simulator(model), Coder(model.schema)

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

    @torch.inference_mode()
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
        n, rulebook = len(state.advised), self.model.guard.rulebook
        raw = self.coder.read(observation, n)
        doses = (
            rulebook.choices[state.advised] if taken is None else self.coder.read_taken(taken, n)
        )
        history, latest, at, probabilities = self.decide(state.history, state.latest, raw, doses)
        rulebook.refuse_deadlock(latest, doses, at.lawful)
        generator = torch.Generator().set_state(state.random_state)
        action = sample(probabilities, generator)
        supported = None if self.model.guard.guardian is None else at.supported
        after = PolicyState(
            history, action, probabilities, generator.get_state(), latest, supported
        )
        return self.schema.decode_actions(action), after

    def decide(
        self, history: State, latest: Tensor, raw: Tensor, previous: Tensor
    ) -> tuple[State, Tensor, Situation, Tensor]:
        """One step on raw tensors, from the row [B, F] and the action that led to it."""
        history = self._simulator.observe(
            history, self.coder.joint(previous), self.coder.encode(raw)
        )
        latest = torch.where(raw.isnan(), latest, raw)
        return history, latest, *self.weigh(history, latest, previous)

    def weigh(self, history: State, latest: Tensor, previous: Tensor) -> tuple[Situation, Tensor]:
        """The situation after each history, and the probabilities [B, A]."""
        review = self.model.guard.rulebook.review(latest, previous, self.model.allowed(history))
        at = self.model.situation(history, review)
        probabilities = self.rule(at)
        if self.schema.horizon:
            # No gain was planned or evaluated past the horizon, so practice takes over there.
            planned = history.step[:, None] < self.schema.horizon
            probabilities = torch.where(planned, probabilities, at.within_rules(at.practice))
        return at, probabilities
