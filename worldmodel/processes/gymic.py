"""GYMIC (Kiani, Wang and Xu, 2019): three recurrent networks fitted to MIMIC-III sepsis stays.

Its files have no licence, so they are read from the user's own checkout.
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from worldmodel.errors import InputError
from worldmodel.processes.env import ColumnEnv, Columns

FEATURES = """albumin anion_gap bands bicarbonate bilirubin bun chloride creatinine diastolic_bp
glucose_chart glucose_lab heart_rate haematocrit haemoglobin inr lactate mean_bp paco2 platelets
potassium pt ptt respiratory_rate sodium spo2 systolic_bp temperature wbc age male race_1 race_2
race_3 race_4 height weight ventilated sofa lods sirs qsofa qsofa_1 qsofa_2 qsofa_3 elixhauser
blood_culture""".split()  # noqa: SIM905
LACTATE, SOFA, KEPT = 15, 37, [28, *range(30, 36)]
EDGES = np.unique(np.outer([-1, 1], [0, 0.2, 0.4, 0.6, 0.8, 1, 1.5, 2, 3]))
"""The 18 x 18 grid of Bhoj et al."""
WINDOW, CHUNK = 10, 2048


class Network:
    """Keras's LSTM(50), Dense(128) and Dense, from an HDF5 file."""

    def __init__(self, path: Path) -> None:
        try:
            import h5py
        except ImportError:
            raise InputError("The gymic process reads HDF5 files. Run: pip install h5py") from None
        with h5py.File(path) as file:
            self.lstm, self.hidden, self.output = (
                {
                    name.removesuffix(":0"): torch.from_numpy(weight[()])
                    for name, weight in file[f"model_weights/{layer}/{layer}"].items()
                }
                for layer in ("lstm", "dense", "dense_1")
            )

    def __call__(self, rows: Tensor) -> Tensor:
        """From rows [B, WINDOW, inputs]. Trailing inputs that it does not take are left out."""
        kernel, recurrent = self.lstm["kernel"], self.lstm["recurrent_kernel"]
        output = cell = torch.zeros(len(rows), len(recurrent))
        for row in rows[..., : len(kernel)].unbind(1):
            gates = torch.addmm(self.lstm["bias"], row, kernel).addmm_(output, recurrent)
            take, keep, _, show = (0.2 * gates + 0.5).clamp_(0, 1).chunk(4, dim=1)
            cell = keep * cell + take * gates.chunk(4, dim=1)[2].tanh()
            output = show * cell.tanh()
        hidden = (output @ self.hidden["kernel"] + self.hidden["bias"]).relu()
        return hidden @ self.output["kernel"] + self.output["bias"]


@cache
def _checkout(path: Path) -> tuple[list[Network], Tensor]:
    folder = path / "gym_sepsis" / "envs" / "model"
    try:
        names = ("states", "termination", "outcome")
        networks = [Network(folder / f"sepsis_{name}.model") for name in names]
        with np.load(folder / "sepsis_starting_states.npz") as arrays:
            starts = arrays["sepsis_starting_states"]
    except (OSError, KeyError) as error:
        raise InputError(
            f"{folder}: GYMIC's files are missing or damaged. Set process.path to a checkout "
            "of akiani/gym-sepsis."
        ) from error
    return networks, torch.from_numpy(starts).flatten(1)[:, : len(FEATURES)].float()


def raghu_reward(before: Tensor, after: Tensor) -> Tensor:
    """The shaped reward of Raghu et al. (2017), on z-scores as Bhoj et al. pay it."""
    sofa, lactate = ((after - before)[:, column] for column in (SOFA, LACTATE))
    stuck = (sofa == 0) & (after[:, SOFA] > 0)
    return -0.025 * stuck - 0.125 * sofa - 2 * lactate.tanh()


class GymicEnv(ColumnEnv):
    """Survival pays 15 and death -15. Only the first row is random."""

    def __init__(self, path: Path, num_envs: int, restart: bool = True) -> None:
        self.networks, self.starts = _checkout(path)
        columns: dict[str, spaces.Space] = {
            **{name: spaces.Box(-np.inf, np.inf, (), np.float32) for name in FEATURES},
            **{name: spaces.Discrete(len(EDGES) + 1) for name in ("sofa_bin", "lactate_bin")},
        }
        super().__init__(columns, {"fluid": 5, "vasopressor": 5}, 100, num_envs, restart)
        self.features = torch.zeros(num_envs, len(FEATURES))
        self.history = torch.zeros(num_envs, WINDOW, len(FEATURES) + 2)

    def _begin(self, fresh: NDArray) -> None:
        self.features[fresh] = self.starts[
            self.np_random.integers(len(self.starts), size=fresh.sum())
        ]
        self.history[fresh] = 0

    def _advance(self, actions: NDArray, running: NDArray) -> tuple[NDArray, NDArray]:
        reward, ended = torch.zeros(self.num_envs), torch.zeros(self.num_envs, dtype=torch.bool)
        given = torch.tensor(np.stack([actions, self.steps], axis=1), dtype=torch.float32)
        states, termination, outcome = self.networks
        for index in torch.from_numpy(np.flatnonzero(running)).split(CHUNK):
            before = self.features[index]
            row = torch.cat([before, given[index]], dim=1)
            history = torch.cat([self.history[index, 1:], row[:, None]], dim=1)
            after, ends = states(history), termination(history).argmax(1) == 1
            after[:, KEPT] = before[:, KEPT]
            paid = raghu_reward(before, after)
            paid[ends] = 30.0 * outcome(history[ends]).argmax(1) - 15
            self.features[index], self.history[index] = after, history
            reward[index], ended[index] = paid, ends
        return reward.double().numpy(), ended.numpy()

    def _observe(self) -> Columns:
        columns: dict[str, Any] = dict(zip(FEATURES, self.features.numpy().T.copy(), strict=True))
        return columns | {f"{n}_bin": np.digitize(columns[n], EDGES) for n in ("sofa", "lactate")}
