"""The sizes and the data that both sides get. It needs only numpy."""

import time

import numpy as np

COLUMNS, ACTIONS, LENGTH = 47, 25, 20
BATCH, WIDTH = 128, 256
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS"), "1")


def logs(episodes):
    """Observations [N, COLUMNS], actions and rewards of episodes with LENGTH steps each."""
    rng = np.random.default_rng(0)
    obs = (
        rng.standard_normal((episodes, LENGTH, COLUMNS), np.float32).cumsum(1).reshape(-1, COLUMNS)
    )
    return obs, rng.integers(ACTIONS, size=len(obs)), rng.standard_normal(len(obs), np.float32)


def columns(episodes):
    obs, action, reward = logs(episodes)
    named = {f"x{i}": obs[:, i].astype(float) for i in range(COLUMNS)}
    return named | {"id": np.arange(len(obs)) // LENGTH, "a": action, "r": reward.astype(float)}


def timed(work, repeats=1):
    """The median seconds of a call, after one to warm up if there are several."""
    times = []
    for _ in range(repeats + (repeats > 1)):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return float(np.median(times[-repeats:]))
