"""Columns that give away the future are refused by their values, and fair ones are not."""

import numpy as np
import polars as pl
import pytest
from plants import TANK, tank_table
from toys import BASIC

from worldmodel import InputError
from worldmodel.logs.config import DataConfig
from worldmodel.logs.leaks import refuse_leaks
from worldmodel.logs.reading import read_logs
from worldmodel.pipeline import sources
from worldmodel.pipeline.config import load_config

N, T, rng = 400, 6, np.random.default_rng(0)
X = (rng.normal(size=(N, 1)) + 0.3 * rng.normal(size=(N, T)).cumsum(1)).ravel()
DIED = np.repeat(rng.random(N) < 1 / (1 + np.exp(1 - 2 * X[::T])), T)
DOSE, R = rng.exponential(size=N * T) * (rng.random(N * T) < 0.6), rng.normal(size=N * T)
NOISE, IS_LAST, GIVEN = rng.normal(size=N * T), np.arange(N * T) % T == T - 1, DOSE > 0
TABLE = pl.DataFrame(
    {"id": np.arange(N * T) // T, "t": np.arange(N * T) % T, "x": X, "died": DIED, "r": R}
).with_columns(a=DOSE)


def check(column, table=TABLE, **keys):
    roles = {"observations": ["x", "c"], "actions": {"a": {"bins": 4}}, "outcome": "1 - died"}
    config = DataConfig(**BASIC | roles | keys)
    refuse_leaks(read_logs(config, 0, table.with_columns(c=column)), config)


def choosing(action):
    return {"table": TABLE.with_columns(a=action), "actions": {"a": "categorical"}}


LEAKS = {
    "the outcome": (DIED, {}, "outcome"),
    "a noisy outcome": (7 - DIED + 0.1 * NOISE, {}, "outcome"),
    "a later outcome": (DIED | np.repeat(rng.random(N) < 0.1, T), {}, "outcome"),
    "in words": (np.where(DIED, "morgue", rng.choice(["home", "ward"], N * T)), {}, "outcome"),
    "by being there": (np.where(DIED, NOISE, np.nan), {}, "outcome"),
    "on the last row": (DIED & IS_LAST, {}, "outcome"),
    "the return": (np.repeat(R.reshape(N, T).sum(1), T), {"outcome": None, "horizon": T}, "return"),
    "a last reward among others": (
        DIED,
        {"outcome": None, "horizon": T, "table": TABLE.with_columns(r=R - 30 * DIED * IS_LAST)},
        "(outcome|return)",
    ),
    "a dose called exogenous": (DOSE, {"observations": ["x"], "exogenous": ["c"]}, "action"),
    "the reward": (R, {}, "reward"),
    "a scaled dose": ((DOSE - 1) / 3, {}, "action"),
    "a noisy dose": (DOSE + 0.02 * NOISE, {}, "action"),
    "a choice": (1.0 * GIVEN, choosing(GIVEN), "action"),
    "a dose behind its bins": (DOSE, choosing(np.ceil(DOSE).clip(0, 3)), "action"),
    "a kind of treatment": (GIVEN & (NOISE > 0), choosing(GIVEN), "action"),
}
FAIR = {
    "noise": (NOISE, {}),
    "the last dose": (np.roll(DOSE, 1), {}),
    "the dose of the window seen": (DOSE, {"timing": "same_window"}),
    "the outcome, after the last decision": (DIED & IS_LAST, {"timing": "same_window"}),
    "a state that decides the ending": (np.where(IS_LAST, DIED, NOISE), {}),
    "an allowed column": (DIED, {"allow_leaks": ["c"]}),
    "a threshold rule": (NOISE, choosing(NOISE > 0)),
    "a rule of many steps": (NOISE, choosing(np.round(3 * NOISE))),
    "a rule and its flag": (X > 0, choosing(X > 0)),
    "a rule on a scale": (np.round(X).clip(-2, 2), choosing(np.round(X) > 0)),
    "a dose in proportion": (NOISE, {"table": TABLE.with_columns(a=(-NOISE).clip(0))}),
    "availability": (NOISE > -1, choosing(GIVEN & (NOISE > -1))),
    "what the reward is made of": (NOISE, {"reward": "c"} | {"timing": "same_window"}),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_refused(name):
    column, keys, what = LEAKS[name]
    with pytest.raises(InputError, match=f"column 'c' gives away the [a-z' ]*{what}[^;]*$"):
        check(column, **keys)


@pytest.mark.parametrize("name", FAIR)
def test_a_fair_column_passes(name):
    assert check(FAIR[name][0], **FAIR[name][1]) is None


def test_a_plant_under_proportional_control_and_the_echo_of_its_valve():
    table = tank_table(500, dither=0, drift=0.05).with_columns(
        echo="valve", late=pl.col("valve").shift()
    )
    config = DataConfig(**TANK | {"observations": ["level", "late", "echo"], "reward": "valve"})
    with pytest.raises(InputError, match=r"column 'echo' gives away the action[^;]*$"):
        refuse_leaks(read_logs(config, 0, table), config)


def test_a_deterministic_clinician_is_no_leak():
    config = load_config(
        "sepsis", {"process": {"name": "sepsis", "episodes": 300}, "data.propensity": None}
    )
    assert sources.read(config, config.process.simulate(0)).episodes.n_rows > 300


def test_heartsteps(shared):
    path = shared / "data" / "heartsteps" / "suggestions.csv"
    fair = ["avail", "jbsteps30pre", "dec.temperature", "recognized.activity", "sugg.select.slot"]
    leaks = ["is.randomized", "send.active", "send.sedentary", "jbsteps30.zero", "jbsteps60"]
    keys = {"episode": "user.index", "time": "decision.index", "reward": "jbsteps30"}
    keys |= {"observations": fair + leaks, "actions": {"send": "categorical"}, "path": str(path)}
    config = DataConfig(**BASIC | keys)
    with pytest.raises(InputError) as error:
        refuse_leaks(read_logs(config), config)
    assert [name for name in fair + leaks if f"'{name}' gives" in str(error.value)] == leaks
