"""ICU-Sepsis (Choudhary, Gupta and Thomas, RLC 2024): a process estimated from MIMIC-III stays."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from worldmodel.errors import InputError
from worldmodel.processes.tabular import TabularProcess, Transitions

DEATH, SURVIVAL = 713, 714


def _array(name: str) -> NDArray:
    # Importing the package would import the retired `gym`, so only its data file is read.
    package = find_spec("icu_sepsis")
    if package is None or package.origin is None:
        raise InputError("The icu-sepsis process needs its data. Run: pip install icu-sepsis")
    with np.load(Path(package.origin).parent / "envs" / "assets" / "dynamics.npz") as arrays:
        return arrays[name]


@cache
def process() -> TabularProcess:
    """Survival pays 1. The logs show the 47 features of a state, never its number."""
    features = _array("state_cluster_centers").astype(float)
    states = np.arange(len(features))
    return TabularProcess(
        Transitions.from_dense(_array("tx_mat")),
        start=_array("d_0") / _array("d_0").sum(),
        reward=(states == SURVIVAL).astype(float),
        terminal=states >= DEATH,
        observations={f"x{i}": column for i, column in enumerate(features.T)},
        actions={"treatment": 25},
        max_steps=500,
    )


def clinician() -> NDArray:
    """[S, A] The clinicians' policy, as the authors estimated it."""
    policy = _array("expert_policy")
    policy[policy.sum(axis=1) == 0] = 1.0
    return policy / policy.sum(axis=1, keepdims=True)
