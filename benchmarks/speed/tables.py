"""Made-up logs of any shape, in which the best action depends on the first column."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

ROWS_PER_FILE = 500_000


class Shape(NamedTuple):
    episodes: int
    steps: int = 20
    columns: int = 47
    actions: int = 25
    longest: int = 0
    """The steps of one more episode."""

    @property
    def rows(self):
        return self.episodes * self.steps + self.longest

    def config(self, path):
        data = {
            "path": str(path),
            "episode": "id",
            "time": "t",
            "timing": "observe_then_act",
            "observations": [f"x{i}" for i in range(self.columns)],
            "actions": {"a": "categorical"},
            "reward": "r",
            "terminated": "done",
        }
        return {"data": data}

    def _episodes(self, first, n, steps):
        rng = np.random.default_rng(first)
        obs = rng.standard_normal((self.columns, n, steps))
        action = rng.integers(self.actions, size=(n, steps))
        push = 2 * action / (self.actions - 1) - 1
        for t in range(1, steps):
            obs[..., t] = 0.8 * obs[..., t - 1] + 0.6 * obs[..., t]
            obs[0, :, t] += 0.5 * push[:, t - 1]
        reward = -np.square(obs[0] + push) + rng.standard_normal((n, steps))
        episode, step = np.indices((n, steps))
        named = {"id": first + episode, "t": step, "a": action, "r": reward}
        named |= {"done": step == steps - 1} | {f"x{i}": column for i, column in enumerate(obs)}
        return pl.DataFrame({name: column.ravel() for name, column in named.items()})

    def write(self, folder: Path):
        """As Parquet files of a size that memory can hold."""
        folder.mkdir(parents=True)
        each = max(1, ROWS_PER_FILE // self.steps)
        parts = [
            (i, min(each, self.episodes - i), self.steps) for i in range(0, self.episodes, each)
        ]
        for part in parts + [(self.episodes, 1, self.longest)] * bool(self.longest):
            self._episodes(*part).write_parquet(folder / f"{part[0]:09}.parquet", compression="lz4")
        return folder
