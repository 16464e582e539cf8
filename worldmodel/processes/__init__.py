"""Simulators with known truth. They write logs and score policies; nothing trains on them."""

from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat, PositiveInt

from worldmodel.processes import icu_sepsis, sepsis
from worldmodel.processes.env import ProcessEnv
from worldmodel.processes.rollouts import log_episodes
from worldmodel.processes.tabular import TabularProcess, with_random_draws

PROCESSES = {"sepsis": sepsis, "icu-sepsis": icu_sepsis}


def make(name: str, num_envs: int) -> ProcessEnv:
    """A built-in process as a Gymnasium vector environment."""
    return ProcessEnv(PROCESSES[name].process(), num_envs)


class Annotator(BaseModel, extra="forbid"):
    """Simulated annotations: exact action values plus Gaussian error."""

    share: float = Field(default=1.0, gt=0, le=1)
    """The share of steps at which every other action is annotated."""
    noise: FiniteFloat = Field(default=0.0, ge=0)
    bias: FiniteFloat = 0.0


class ProcessConfig(BaseModel, extra="forbid"):
    """The `process` section: which process, and how its logs are made."""

    name: Literal["sepsis", "icu-sepsis"]
    episodes: PositiveInt = Field(default=20_000, le=2_000_000)
    random: float = Field(default=0.0, ge=0, le=1)
    """The share of steps at which the clinician acts uniformly at random."""
    target_random: float | None = Field(default=None, ge=0, le=1)
    """Adds the probabilities p0, p1, ... of the clinician with this share of random actions."""
    annotator: Annotator = Annotator()

    @property
    def process(self) -> TabularProcess:
        return PROCESSES[self.name].process()

    def clinician(self, random: float) -> NDArray:
        return with_random_draws(PROCESSES[self.name].clinician(), random)

    def logging_policy(self) -> NDArray:
        return self.clinician(self.random)

    def simulate_with_states(self, seed: int) -> tuple[pl.DataFrame, NDArray]:
        """The logs, and the hidden state [rows] behind each row."""
        table = log_episodes(make(self.name, self.episodes), self.logging_policy(), seed)
        states = table["state"].to_numpy()
        if self.target_random is not None:
            target = self.clinician(self.target_random)[states]
            table = table.with_columns(**{f"p{i}": column for i, column in enumerate(target.T)})
        return table.drop("state"), states

    def simulate(self, seed: int) -> pl.DataFrame:
        return self.simulate_with_states(seed)[0]

    def annotate(
        self, table: pl.DataFrame, states: NDArray, discount: float, seed: int
    ) -> pl.DataFrame:
        """Annotations of these logs. They follow the target if there is one, or else the logs."""
        process, how, rng = self.process, self.annotator, np.random.default_rng([seed, 1])
        policy = self.clinician(self.random if self.target_random is None else self.target_random)
        shape = tuple(process.actions.values())
        logged = np.ravel_multi_index([table[name].to_numpy() for name in process.actions], shape)
        chosen = rng.random((len(table), 1)) < how.share
        row, action = (chosen & (np.arange(process.n_actions) != logged[:, None])).nonzero()
        q = process.action_values(policy, discount)[
            table["step"].to_numpy()[row], states[row], action
        ]
        parts = dict(zip(process.actions, np.unravel_index(action, shape), strict=True))
        value = q + rng.normal(how.bias, how.noise, len(q))
        return table.select("episode", "step")[row].with_columns(**parts, value=value)
