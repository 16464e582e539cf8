"""A finite decision process: sampled in batches, and solved exactly by dynamic programming."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


def draw(probabilities: NDArray, rng: np.random.Generator) -> NDArray:
    """One index from each row of [B, A]."""
    cumulative = probabilities.cumsum(axis=1)
    return (cumulative <= rng.random((len(cumulative), 1)) * cumulative[:, -1:]).sum(axis=1)


@dataclass(frozen=True)
class Transitions:
    """The non-zero entries of P(next state | state, action), sorted by state and action."""

    pair: NDArray
    """state * A + action"""
    next_state: NDArray
    probability: NDArray

    @classmethod
    def from_dense(cls, matrix: NDArray) -> "Transitions":
        """From [S, A, S]."""
        rows = matrix.reshape(-1, matrix.shape[-1])
        pair, next_state = rows.nonzero()
        return cls(pair, next_state, rows[pair, next_state] / rows.sum(axis=1)[pair])

    @cached_property
    def _cumulative(self) -> NDArray:
        return self.probability.cumsum()

    def sample(self, pair: NDArray, rng: np.random.Generator) -> NDArray:
        # Each pair's probabilities sum to one, so pair p owns [p, p + 1) of the running total.
        # The margin keeps rounding in that total from reaching a neighbour.
        point = pair + rng.uniform(1e-7, 1 - 1e-7, len(pair))
        return self.next_state[np.searchsorted(self._cumulative, point)]

    def expect(self, value: NDArray) -> NDArray:
        """[S] to [S, A]: the mean of `value` over next states."""
        totals = np.bincount(self.pair, self.probability * value[self.next_state])
        return totals.reshape(len(value), -1)


@dataclass(frozen=True)
class TabularProcess:
    """S states and A actions. The reward and the ending depend on the state that is reached."""

    transitions: Transitions
    start: NDArray
    """[S] Probabilities."""
    reward: NDArray
    """[S]"""
    terminal: NDArray
    """[S]"""
    observations: dict[str, NDArray]
    """The value [S] of each visible column."""
    actions: dict[str, int]
    """The number of choices in each action column. The first varies slowest."""
    max_steps: int

    @property
    def n_actions(self) -> int:
        return int(np.prod(list(self.actions.values())))

    def backup(self, next_value: NDArray, discount: float) -> NDArray:
        """Q [S, A], given the value [S] of the following step."""
        return self.transitions.expect(self.reward + discount * next_value * ~self.terminal)

    def action_values(self, policy: NDArray | None, discount: float = 1.0) -> NDArray:
        """Q [T, S, A] of a policy [S, A], or for None of the optimum that sees state and time."""
        value, q = (
            np.zeros(len(self.start)),
            np.empty((self.max_steps, len(self.start), self.n_actions)),
        )
        for step in reversed(range(self.max_steps)):
            q[step], later = self.backup(value, discount), value
            value = _value_of(q[step], policy)
            if np.abs(value - later).max() < 1e-9:
                q[:step] = q[step]
                break
        return q

    def value(self, policy: NDArray | None, discount: float = 1.0) -> float:
        """The exact value of an episode."""
        return float(self.start @ _value_of(self.action_values(policy, discount)[0], policy))

    def priced_optimum(self, cost: NDArray, price: float) -> tuple[float, float]:
        """The expected total cost and the value of the best policy, if each action [A] is charged.

        These points, and the lines between them, are the best value at each limit on that cost.
        """
        value, spent = np.zeros((2, len(self.start)))
        states = np.arange(len(self.start))
        for _ in range(self.max_steps):
            q, later = (
                self.backup(value, 1.0),
                cost + self.transitions.expect(spent * ~self.terminal),
            )
            best = (q - price * later).argmax(axis=1)
            value, spent = q[states, best], later[states, best]
        return float(self.start @ spent), float(self.start @ value)


def _value_of(q: NDArray, policy: NDArray | None) -> NDArray:
    return q.max(axis=1) if policy is None else (policy * q).sum(axis=1)


def with_random_draws(policy: NDArray, share: float) -> NDArray:
    """The policy [S, A], replaced by a uniform draw this share of the time."""
    return (1 - share) * policy + share / policy.shape[1]
