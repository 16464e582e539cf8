"""The sepsis simulator of Oberst and Sontag (ICML 2019), with diabetes hidden. A toy.

A state is (diabetes, heart rate, pressure, oxygen, glucose, and whether antibiotics, a
vasopressor and ventilation were given on the step before).
"""

from functools import cache, reduce
from itertools import product

import numpy as np
from numpy.typing import NDArray

from worldmodel.processes.tabular import TabularProcess, Transitions

SIZES = {
    "diabetes": 2,
    "heart_rate": 3,
    "blood_pressure": 3,
    "oxygen": 2,
    "glucose": 5,
    "on_antibiotics": 2,
    "on_vasopressor": 2,
    "on_ventilation": 2,
}
NORMAL = {"heart_rate": 1, "blood_pressure": 1, "oxygen": 1, "glucose": 2}
ACTIONS = {"antibiotics": 2, "ventilation": 2, "vasopressor": 2}
STATE = dict(zip(SIZES, np.indices(tuple(SIZES.values())).reshape(len(SIZES), -1), strict=True))
N_STATES, N_VITALS = 1440, 90


def _shift(levels: int, down: float = 0.0, up: float = 0.0) -> NDArray:
    """Any level moves one down or up with these chances. The ends of the scale hold."""
    moves = down * np.eye(levels, k=-1) + up * np.eye(levels, k=1)
    return moves + np.diag(1 - moves.sum(axis=1))


def _move(levels: int, source: int, target: int, chance: float) -> NDArray:
    """One level moves to another with this chance."""
    matrix = np.eye(levels)
    matrix[source, [source, target]] = 1 - chance, chance
    return matrix


def _vitals_step(diabetic: int, before: tuple[int, ...], action: tuple[int, ...]) -> NDArray:
    """[90, 90] The four vitals move independently, given diabetes, the flags and the action."""
    had_antibiotics, had_vasopressor, had_ventilation = before
    antibiotics, ventilation, vasopressor = action

    if antibiotics:
        heart = pressure = _move(3, 2, 1, 0.5)
    elif had_antibiotics:
        heart = pressure = _move(3, 1, 2, 0.1)
    else:
        heart, pressure = _shift(3, 0.1, 0.1), np.eye(3)

    if ventilation:
        oxygen = _move(2, 0, 1, 0.7)
    else:
        oxygen = _move(2, 1, 0, 0.1) if had_ventilation else _shift(2, 0.1, 0.1)

    glucose = _shift(5, 0.3, 0.3) if diabetic else _shift(5, 0.1, 0.1)
    if vasopressor and diabetic:
        pressure = pressure @ np.array([[0.1, 0.5, 0.4], [0.0, 0.1, 0.9], [0.0, 0.0, 1.0]])
        glucose = _shift(5, up=0.5)
    elif vasopressor:
        pressure, glucose = pressure @ _shift(3, up=0.7), np.eye(5)
    elif had_vasopressor:
        pressure = pressure @ _shift(3, down=0.05 if diabetic else 0.1)
    elif not (antibiotics or had_antibiotics):
        pressure = _shift(3, 0.1, 0.1)
    return reduce(np.kron, [heart, pressure, oxygen, glucose])


def _transitions() -> Transitions:
    matrix = np.zeros((2, N_VITALS, 8, 8, 2, N_VITALS, 8))
    switches = list(product((0, 1), repeat=3))
    for diabetic, (flags, before), (index, action) in product(
        (0, 1), enumerate(switches), enumerate(switches)
    ):
        antibiotics, ventilation, vasopressor = action
        after = switches.index((antibiotics, vasopressor, ventilation))
        step = _vitals_step(diabetic, before, action)
        matrix[diabetic, :, flags, index, diabetic, :, after] = step
    return Transitions.from_dense(matrix.reshape(N_STATES, 8, N_STATES))


@cache
def process() -> TabularProcess:
    """Death (-1) at three abnormal vitals; discharge (+1) at none, off every treatment."""
    abnormal = np.sum([STATE[name] != level for name, level in NORMAL.items()], axis=0)
    untreated = STATE["on_antibiotics"] + STATE["on_vasopressor"] + STATE["on_ventilation"] == 0
    reward = ((abnormal == 0) & untreated).astype(float) - (abnormal >= 3)

    thirds = np.array([0.25, 0.5, 0.25])
    glucose = np.array([[0.05, 0.15, 0.6, 0.15, 0.05], [0.01, 0.05, 0.15, 0.6, 0.19]])
    start = (
        np.array([0.8, 0.2])[STATE["diabetes"]]
        * thirds[STATE["heart_rate"]]
        * thirds[STATE["blood_pressure"]]
        * np.array([0.2, 0.8])[STATE["oxygen"]]
        * glucose[STATE["diabetes"], STATE["glucose"]]
        * (untreated & (reward == 0))
    )
    visible = {name: values for name, values in STATE.items() if name != "diabetes"}
    return TabularProcess(
        _transitions(), start / start.sum(), reward, reward != 0, visible, ACTIONS, max_steps=20
    )


@cache
def stationary_optimum() -> NDArray:
    """[S, A] The best policy of the endless problem at discount 0.99, seeing diabetes."""
    value, change = np.zeros(N_STATES), 1.0
    while change > 1e-11:
        q = process().backup(value, 0.99)
        change, value = np.abs(q.max(axis=1) - value).max(), q.max(axis=1)
    lowest_best = (q >= value[:, None] - 1e-9).argmax(axis=1)
    return np.eye(8)[lowest_best]


def clinician() -> NDArray:
    """[S, A] The stationary optimum, followed as if nobody had diabetes."""
    return np.tile(stationary_optimum()[: N_STATES // 2], (2, 1))
