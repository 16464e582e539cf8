"""Small processes and tables with known answers."""

import numpy as np
import polars as pl
import torch

from worldmodel.dynamics.model import Sizes, WorldModel
from worldmodel.guardian import Guard
from worldmodel.logs.config import DataConfig
from worldmodel.logs.reading import read_logs
from worldmodel.networks import ActionValues, Situation
from worldmodel.policy import Policy
from worldmodel.rule import Rule

CLINIC = {
    "episode": "stay",
    "time": "hour",
    "timing": "observe_then_act",
    "observations": ["culture", "level"],
    "context": ["age"],
    "actions": {"drug": "categorical"},
    "reward": "case when drug = 'rest' then 0 else -0.1 end",
    "outcome": "cured",
}
CLINIC_LOGGED, CLINIC_OPTIMUM = 0.1 + 0.8 / 3 - 0.2, 0.8
"""At random, a third of second steps give the right drug and each step costs 0.2 / 3."""


def clinic_table(n=6000, seed=0, drugs_work=True):
    """Three steps. The culture is shown only at the first, and only the second drug matters.

    The drug that matches the culture raises `level`, and the cure rate from 0.1 to 0.9. So the
    best policy needs memory and foresight: rest, the matching drug, rest.
    """
    rng = np.random.default_rng(seed)
    culture = rng.choice(["red", "blue"], n)
    drug = rng.choice(["red", "blue", "rest"], (n, 3))
    helped = drug[:, 1] == culture if drugs_work else rng.random(n) < 1 / 3
    level = rng.normal(10, 1, (n, 3)) + 6 * np.outer(helped, [0, 0, 1])
    return pl.DataFrame(
        {
            "stay": np.repeat(np.arange(n), 3),
            "hour": np.tile([0, 1, 2], n),
            "culture": np.column_stack([culture, np.full((n, 2), "pending")]).ravel(),
            "level": level.ravel(),
            "age": np.repeat(rng.integers(20, 90, n), 3),
            "drug": drug.ravel(),
            "cured": np.repeat(rng.random(n) < 0.1 + 0.8 * helped, 3),
        }
    )


def clinic_value(policy, n=4000):
    """The policy's true value, through `act`."""
    rng = np.random.default_rng(99)
    culture, age = rng.choice(["red", "blue"], n), rng.integers(20, 90, n)
    state, helped, value = policy.start(n), np.zeros(n), 0.0
    for hour in range(3):
        seen = culture if hour == 0 else ["pending"] * n
        level = rng.normal(10, 1, n) + 6 * helped
        action, state = policy.act({"culture": seen, "level": level, "age": age}, state)
        value -= 0.1 * (action["drug"] != "rest").mean()
        helped = action["drug"] == culture if hour == 1 else helped
    return value + 0.1 + 0.8 * helped.mean()


def hurry(monkeypatch):
    """The fits inside a stage are cut short too, for tests of plumbing and not of values."""
    for name, value in {
        "evaluation.fqe.FreshValues.ROUNDS": 2,
        "evaluation.fqe.CriticValues.ROUNDS": 2,
        "evaluation.continuous.values.MOST_UPDATES": 10,
        "worldmodel.dynamics.finishing.MEMBER_UPDATES": 5,
        "worldmodel.continuous.refining.UPDATES": 2,
        "controllers.lagrangian.TRIALS": 1,
        "controllers.tuning.relevance.UPDATES": 5,
    }.items():
        monkeypatch.setattr(name, value)


BASIC = {
    "episode": "id",
    "time": "t",
    "timing": "observe_then_act",
    "observations": ["x"],
    "actions": {"a": "categorical"},
    "reward": "r",
}


def practised(practice):
    """Situations that differ only in what practice does [B, A]."""
    n = len(practice)
    return Situation.unguarded(torch.zeros(n, 1), torch.zeros(n, dtype=torch.long), practice)


def read(columns, seed=0, costs=None, rules=None, **keys):
    """Logs from a dictionary of columns, under BASIC with these keys changed."""
    return read_logs(
        DataConfig(**BASIC | keys), seed, pl.DataFrame(columns, strict=False), (), costs, rules
    )


def messy_table(n=60, seed=0):
    """Uneven episodes with every kind of column, gaps, and cut endings; and their roles."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(2, 9, n)
    episode = np.repeat(np.arange(n), lengths)
    rows = len(episode)
    columns = {
        "id": episode,
        "t": np.concatenate([np.arange(k) for k in lengths]),
        "x": rng.normal(50, 5, rows),
        "lab": np.where(rng.random(rows) < 0.6, np.nan, rng.normal(2, 1, rows)),
        "grade": rng.choice([1.0, 2.0, 5.0, np.nan], rows),
        "mode": rng.choice(["auto", "manual", ""], rows),
        "age": rng.integers(20, 90, n)[episode],
        "weather": rng.normal(0, 1, rows),
        "a": rng.choice(["on", "off"], rows),
        "dose": rng.choice([0, 1], rows) * rng.random(rows),
        "r": rng.normal(0, 1, rows),
        "done": (rng.random(n) < 0.7)[episode],
    }
    roles = {
        "observations": ["x", "lab", "grade", "mode"],
        "context": ["age"],
        "exogenous": ["weather"],
        "actions": {"a": "categorical", "dose": {"bins": 3}},
        "terminated": "done",
    }
    return pl.DataFrame(columns), roles


def messy_logs(n=60, seed=0, **keys):
    table, roles = messy_table(n, seed)
    return read(table, **roles | keys)


def random_model(logs, core="gru"):
    """A small model in which no weight is zero, so that every path carries signal."""
    model = WorldModel.for_logs(
        logs.schema, logs.episodes, Sizes(width=16, memory=8, prototypes=5, core=core)
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += parameter.requires_grad * 0.2 * torch.randn_like(parameter)
    return model.eval()


def eager(logs):
    """A policy that wants the last action."""
    model, n = random_model(logs).requires_grad_(False), logs.schema.n_actions
    model.guard = Guard(logs.rulebook)
    values = ActionValues(model.encoder.belief_size, 5, n, 4)
    values.table.data[:] = 100 * torch.arange(n)
    return Policy(model, Rule(values, logs.schema.action_shape))


MEASURED = """GCS HR SysBP MeanBP DiaBP RR SpO2 Temp_C FiO2_1 Potassium Sodium Chloride Glucose BUN
Creatinine Magnesium Calcium Ionised_Ca CO2_mEqL SGOT SGPT Total_bili Albumin Hb WBC_count
Platelets_count PTT PT INR Arterial_pH paO2 paCO2 Arterial_BE HCO3 Arterial_lactate Shock_Index
PaO2_FiO2 output_4hourly cumulated_balance Weight_kg"""


def icu_table(n, seed=0):
    """Made-up stays under the AI Clinician's column names. The sicker get more of each dose."""
    rng, names = np.random.default_rng(seed), MEASURED.split()
    kept = np.arange(20) < rng.integers(7, 21, (n, 1))
    stay, bloc = kept.nonzero()
    sick = (rng.normal(size=(n, 1)) + 0.3 * rng.normal(size=kept.shape).cumsum(1))[kept]
    died = (rng.random(n) < 1 / (1 + np.exp(1.5 - sick[kept.sum(1).cumsum() - 1])))[stay]
    values = 50 + 5 * (
        np.outer(sick, rng.normal(size=len(names))) + rng.normal(size=(len(stay), len(names)))
    )
    vaso, fluid = (np.roll(sick, 1) + rng.normal(size=(2, len(stay))) + [[-1], [1]]).clip(0)
    return pl.DataFrame(
        {
            "bloc": bloc + 1,
            "icustayid": stay,
            "charttime": 7e9 + 14_400 * bloc,
            "gender": stay % 2,
            "age": rng.uniform(20, 90, n)[stay],
            "elixhauser": rng.integers(10, size=n)[stay],
            "re_admission": (stay % 7 == 0) * 1,
            "died_in_hosp": died * 1,
            "mortality_90d": (died | (stay % 10 == 0)) * 1,
            "SOFA": (6 + 2 * sick).round().clip(0),
            "SIRS": rng.integers(5, size=len(stay)),
            "mechvent": (sick > 0.5) * 1,
            **dict(zip(names, values.round(2).T, strict=True)),
            "median_dose_vaso": 0.1 * vaso,
            "max_dose_vaso": 0.2 * vaso,
            "input_4hourly": 200 * fluid,
        }
    )
