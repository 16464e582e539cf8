"""Small continuous processes with known answers."""

import numpy as np
import polars as pl
import torch

from worldmodel.continuous.training import FitModel
from worldmodel.logs.config import DataConfig
from worldmodel.logs.reading import read_logs
from worldmodel.training import minimise

TANK = {
    "time": "t",
    "timing": "observe_then_act",
    "observations": ["level"],
    "exogenous": ["inflow"],
    "actions": {"valve": {"low": -3, "high": 3}},
    "reward": "-(next_level - 1) * (next_level - 1)",
    "horizon": 16,
}
TANK_GAIN, TANK_DEAD_TIME = 2.0, 3


def tank_step(level, valve, inflow, noise):
    return 0.8 * level + 0.2 * (TANK_GAIN * valve + inflow) + noise


def tank_table(n=3000, seed=0, dither=0.5, drift=0.0, sensor=0.0, feedback=0.3):
    """A first-order lag with dead time, held near zero by a P controller.

    `drift` is a slow disturbance that is not logged. `sensor` is noise in the logged level that
    the controller did not have.
    """
    rng = np.random.default_rng(seed)
    level, valve, inflow, hidden = np.zeros((4, n + 1))
    for t in range(n):
        valve[t] = -feedback * level[t] + dither * rng.normal()
        arriving = valve[t - TANK_DEAD_TIME] if t >= TANK_DEAD_TIME else 0.0
        hidden[t + 1] = 0.97 * hidden[t] + drift * rng.normal()
        inflow[t + 1] = 0.95 * inflow[t] + 0.1 * rng.normal()
        level[t + 1] = tank_step(level[t], arriving, inflow[t], hidden[t] + 0.03 * rng.normal())
    logged = level + sensor * rng.normal(size=n + 1)
    return pl.DataFrame({"t": range(n + 1), "level": logged, "inflow": inflow, "valve": valve})[:n]


def play_tank(policy, steps=60, n=40):
    """The levels and the valve's positions [steps, n], through `act`."""
    rng, state, history = np.random.default_rng(5), policy.start(n), []
    (level, inflow), pipe = np.zeros((2, n)), [np.zeros(n)] * TANK_DEAD_TIME
    for step in range(steps):
        taken = None if step else {"valve": np.zeros(n)}
        action, state = policy.act({"level": level, "inflow": inflow}, state, taken)
        arriving, *pipe = [*pipe, action["valve"]]
        level = tank_step(level, arriving, inflow, 0.03 * rng.normal(size=n))
        inflow = 0.95 * inflow + 0.1 * rng.normal(size=n)
        history.append((level, action["valve"]))
    return np.array(history).transpose(1, 0, 2)


DOSING = {
    "episode": "row",
    "timing": "observe_then_act",
    "observations": ["weight"],
    "actions": {"dose": {"low": -4, "high": 4}, "route": "categorical"},
    "reward": "relief",
}


def relief(weight, dose, route):
    """At best 0.5, by a dose of half the weight, injected if the weight is above zero."""
    return -((dose - weight / 2) ** 2) + 0.5 * ((route == "injected") == (weight > 0))


def dosing_table(n=3000, seed=0):
    """One step. Practice is worth -1.25 + 0.25."""
    rng = np.random.default_rng(seed)
    (weight, dose), route = rng.normal(size=(2, n)), rng.choice(["oral", "injected"], n)
    density = np.exp(-(dose**2) / 2) / (2 * np.pi) ** 0.5 / 2
    paid = relief(weight, dose, route) + 0.2 * rng.normal(size=n)
    columns = {"weight": weight, "dose": dose, "route": route, "relief": paid, "density": density}
    return pl.DataFrame(columns)


def fitted(table, keys, updates=1):
    """The model stage, without Lightning. With few updates, it is the linear part."""
    logs, stage = read_logs(DataConfig(**keys), 0, table), FitModel(width=16)
    stage.prepare(logs)
    minimise(lambda _: stage.loss()[0], range(updates), stage, stage.learning_rate, 0.0)
    with torch.no_grad():
        stage.on_train_end()
    return stage, logs
