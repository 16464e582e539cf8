"""Simulators with known truth. They write logs and score policies; nothing trains on them."""

from typing import Literal

import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel, Field, PositiveInt

from worldmodel.processes import icu_sepsis, sepsis
from worldmodel.processes.env import ProcessEnv
from worldmodel.processes.rollouts import log_episodes
from worldmodel.processes.tabular import with_random_draws

PROCESSES = {"sepsis": sepsis, "icu-sepsis": icu_sepsis}


def make(name: str, num_envs: int) -> ProcessEnv:
    """A built-in process as a Gymnasium vector environment."""
    return ProcessEnv(PROCESSES[name].process(), num_envs)


class ProcessConfig(BaseModel, extra="forbid"):
    """The `process` section: which process, and how its logs are made."""

    name: Literal["sepsis", "icu-sepsis"]
    episodes: PositiveInt = Field(20_000, le=2_000_000)
    random: float = Field(0.0, ge=0, le=1)
    """The share of steps at which the clinician acts uniformly at random."""

    def logging_policy(self) -> NDArray:
        return with_random_draws(PROCESSES[self.name].clinician(), self.random)

    def simulate(self, seed: int) -> pl.DataFrame:
        return log_episodes(make(self.name, self.episodes), self.logging_policy(), seed)
