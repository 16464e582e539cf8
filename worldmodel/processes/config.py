"""The `process` section: which process, and how its logs are made."""

import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat, PositiveInt, model_validator

from worldmodel.errors import InputError
from worldmodel.processes import icu_sepsis, overdose, plant, sepsis, ventilator
from worldmodel.processes.custom import CustomEnv
from worldmodel.processes.driven import Driven
from worldmodel.processes.env import ColumnEnv, Columns, TabularEnv
from worldmodel.processes.gymic import GymicEnv
from worldmodel.processes.rollouts import Practice, log_episodes
from worldmodel.processes.tabular import TabularProcess, with_random_draws
from worldmodel.progress import track

TABULAR = {"sepsis": sepsis, "icu-sepsis": icu_sepsis}
DRIVEN, PLANT_STEPS = ("ventilator", "plant"), 20_000
SIDE_BY_SIDE = {"gymic": 20_000, "gymnasium": 250}
"""The most episodes that are run at once, where each takes much memory."""


class Annotator(BaseModel, extra="forbid"):
    """Simulated annotations: exact action values plus Gaussian error."""

    share: float = Field(default=1.0, gt=0, le=1)
    """The share of steps at which every other action is annotated."""
    noise: FiniteFloat = Field(default=0.0, ge=0)
    bias: FiniteFloat = 0.0


def _starting_with(
    actions: NDArray, practice: Practice, env: ColumnEnv, rng: np.random.Generator
) -> Practice:
    """These first actions, and then practice. Past the start, luck comes from `rng`."""

    def choose(seen: Columns, alive: NDArray) -> tuple[NDArray, Columns]:
        env.np_random = rng
        chances, _ = practice(seen, alive)
        return (chances if env.steps.any() else np.eye(env.n_actions)[actions]), {}

    return choose


class ProcessConfig(BaseModel, extra="forbid"):
    name: Literal["sepsis", "icu-sepsis", "gymic", "overdose", "gymnasium", "ventilator", "plant"]
    episodes: PositiveInt = Field(default=20_000, le=2_000_000)
    random: float = Field(default=0.0, ge=0, le=1)
    """The share of steps at which the clinician acts uniformly at random."""
    target_random: float | None = Field(default=None, ge=0, le=1)
    """Adds the probabilities p0, p1, ... of the clinician with this share of random actions."""
    annotator: Annotator = Annotator()
    distractors: int = Field(default=0, ge=0, le=300)
    """Adds this many predictable columns that have nothing to do with the process."""
    lung: ventilator.Lung | None = None
    """Of the ventilator. Default: balloon."""
    steps: PositiveInt | None = Field(default=None, le=2_000_000)
    """Of the plant's one series."""
    path: str | None = None
    """GYMIC's checkout."""
    env: str | None = None
    env_args: dict[str, Any] | None = None
    policy: str | None = None
    """`module:function`, from observation columns to the logging policy's probabilities."""

    @model_validator(mode="after")
    def _keys_fit(self) -> Self:
        if self.name == "gymic" and self.path is None:
            raise ValueError("give process.path, a checkout of akiani/gym-sepsis")
        if (self.name == "gymnasium") != bool(self.env):
            raise ValueError("a Gymnasium id in process.env goes with the name gymnasium")
        if self.name not in TABULAR and self.target_random is not None:
            raise ValueError(f"{self.name} has no clinician for target_random")
        if self.name not in TABULAR and self.distractors:
            raise ValueError(f"only {' and '.join(TABULAR)} take distractors")
        if self.name in TABULAR and self.policy:
            raise ValueError(f"{self.name} is logged by its own clinician, so remove policy")
        if (self.lung and self.name != "ventilator") or (self.steps and self.name != "plant"):
            raise ValueError("lung goes with the ventilator, and steps with the plant")
        if self.name in DRIVEN and (self.policy or self.random):
            raise ValueError(f"{self.name} is logged by its own controller")
        if self.name == "plant" and self.episodes != type(self).model_fields["episodes"].default:
            raise ValueError("the plant is one series. Set its length by process.steps")
        return self

    def driven(self, n: int, seed: int) -> Driven:
        """Runs to score a controller on. Lungs of the family have settings that no log has."""
        if self.name == "plant":
            return plant.Reactors(n, seed)
        return ventilator.Breaths(self.lung or "balloon", n)

    def _driven_table(self, seed: int) -> pl.DataFrame:
        if self.name == "plant":
            steps = self.steps or PLANT_STEPS
            return (
                plant.Reactors(1, seed, steps).logged(plant.practice(steps, seed)).drop("episode")
            )
        lung, n = self.lung or "balloon", self.episodes
        breaths = ventilator.Breaths(lung, n, ventilator.LOGGED_SETTINGS)
        return breaths.logged(ventilator.practice(n, seed))

    @property
    def process(self) -> TabularProcess:
        return TABULAR[self.name].process()

    def clinician(self, random: float) -> NDArray:
        return with_random_draws(TABULAR[self.name].clinician(), random)

    def logging_policy(self) -> NDArray:
        return self.clinician(self.random)

    def make(self, num_envs: int) -> ColumnEnv:
        if self.name == "gymic":
            return GymicEnv(Path(self.path or ""), num_envs, restart=False)
        if self.name == "overdose":
            return overdose.OverdoseEnv(num_envs)
        if self.env:
            return CustomEnv(self.env, self.env_args or {}, num_envs)
        return TabularEnv(self.process, num_envs, self.distractors)

    def batches(self, episodes: int, seed: int) -> Iterator[tuple[int, ColumnEnv, int]]:
        """For each batch of these episodes: its first's number, its environment and its seed."""
        size = SIDE_BY_SIDE.get(self.name, episodes)
        firsts = range(0, episodes, size)
        shown = track(firsts, "episodes", leave=False) if episodes > size else firsts
        for i, first in enumerate(shown):
            env = self.make(min(size, episodes - first))
            yield first, env, seed + i * 2**32
            env.close()

    def practice(self, env: ColumnEnv) -> Practice:
        """The clinician, or the user's policy, or else uniform draws."""
        if isinstance(env, TabularEnv):
            table = self.logging_policy()
            return lambda _, alive: (table[env.state[alive]], {"state": env.state[alive]})
        try:
            function = self.policy and pkgutil.resolve_name(self.policy)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"process.policy: cannot import {self.policy!r}. {error}") from error
        if self.name == "overdose" and not function:
            usual = with_random_draws(overdose.PRACTICE[None], self.random)
            return lambda _, alive: (usual.repeat(len(alive), axis=0), {})

        def choose(seen: Columns, alive: NDArray) -> tuple[NDArray, Columns]:
            everything = np.ones(len(alive))
            allowed = np.stack(
                [seen.get(f"allowed_{i}", everything) for i in range(env.n_actions)], 1
            )
            uniform = allowed / allowed.sum(1, keepdims=True)
            own = np.asarray(function(seen), dtype=float) if function else uniform
            if own.shape != uniform.shape or (own < 0).any() or not np.allclose(own.sum(1), 1):
                raise InputError(f"{self.policy} must give probabilities of shape {uniform.shape}.")
            return (1 - self.random) * own + self.random * uniform, {}

        return choose

    def _table(self, seed: int) -> pl.DataFrame:
        if self.name in DRIVEN:
            return self._driven_table(seed)
        table = pl.concat(
            log_episodes(env, self.practice(env), own).with_columns(pl.col("episode") + first)
            for first, env, own in self.batches(self.episodes, seed)
        )
        if self.target_random is None:
            return table
        target = self.clinician(self.target_random)[table["state"].to_numpy()]
        return table.with_columns(**{f"p{i}": column for i, column in enumerate(target.T)})

    def simulate_with_states(self, seed: int) -> tuple[pl.DataFrame, NDArray]:
        """A tabular process's logs, and the hidden state [rows] behind each row."""
        table = self._table(seed)
        return table.drop("state"), table["state"].to_numpy()

    def simulate(self, seed: int) -> pl.DataFrame:
        table = self._table(seed)
        return table.drop("state") if self.name in TABULAR else table

    def replay(self, table: pl.DataFrame, seed: int) -> pl.DataFrame:
        """Annotations of the logs that this seed gave, as Bhoj et al. make them.

        Each episode starts again with another first action, drawn at random, and practice takes
        over. The annotation is its undiscounted return.
        """
        rng, starts, tables = np.random.default_rng([seed, 2]), table.filter(step=0), []
        for first, env, own in self.batches(self.episodes, seed):
            logged = starts.slice(first, env.num_envs).select(*env.actions).to_numpy().T
            other = np.ravel_multi_index(logged, tuple(env.actions.values()))
            other = (other + rng.integers(1, env.n_actions, len(other))) % env.n_actions
            again = log_episodes(env, _starting_with(other, self.practice(env), env, rng), own)
            tables.append(again.with_columns(pl.col("episode") + first))
        kept = pl.col("step", *env.actions).first()
        episodes = pl.concat(tables).group_by("episode", maintain_order=True)
        return episodes.agg(kept, value=pl.col("reward").sum())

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
