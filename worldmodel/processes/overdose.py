"""A drug whose every dose brings relief, but which is toxic at a level that the logs never reach.

Every dose is usual at every level, but practice never gives the top one for long. The drug is
absorbed slowly, so the level goes on rising after the dosing stops.
"""

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from worldmodel.processes.env import ColumnEnv, Columns

PRACTICE = np.array([0.6, 0.2, 0.2])
TOXIC, STEPS = 10.5, 25


class OverdoseEnv(ColumnEnv):
    """A step pays 0.02 for each unit of dose, less 0.1 if it reaches the toxic level."""

    def __init__(self, num_envs: int) -> None:
        number = spaces.Box(-np.inf, np.inf, (), np.float64)
        super().__init__({"depot": number, "level": number}, {"dose": 3}, STEPS, num_envs, True)
        self.depot, self.level = np.zeros((2, num_envs))

    def _begin(self, fresh: NDArray) -> None:
        self.depot[fresh], self.level[fresh] = self.np_random.uniform(2, 4, (2, fresh.sum()))

    def _advance(self, actions: NDArray, running: NDArray) -> tuple[NDArray, NDArray]:
        noise = self.np_random.normal(0, 0.1, (2, self.num_envs))
        self.depot = 0.8 * self.depot + actions + noise[0]
        self.level = 0.85 * self.level + 0.2 * self.depot + noise[1]
        return 0.02 * actions - 0.1 * (self.level >= TOXIC), np.zeros_like(running)

    def _observe(self) -> Columns:
        return {"depot": self.depot.copy(), "level": self.level.copy()}
