"""Time each kind of guardian on random rows: python benchmarks/guardian.py [ROWS]"""

import sys
import time

import numpy as np
import polars as pl

from worldmodel.guardian import Guardian
from worldmodel.logs.config import DataConfig
from worldmodel.logs.reading import read_logs
from worldmodel.networks import pick
from worldmodel.safety import GuardConfig

COLUMNS, ACTIONS, LENGTH = 10, 25, 20


def main(rows: int) -> None:
    rng = np.random.default_rng(0)
    columns = {f"x{i}": rng.normal(size=rows) for i in range(COLUMNS)}
    data = DataConfig(
        episode="id",
        timing="observe_then_act",
        observations=list(columns),
        actions={"a": "categorical"},
        reward="x0",
        horizon=LENGTH,
    )
    columns |= {"id": np.arange(rows) // LENGTH, "a": rng.integers(ACTIONS, size=rows)}
    logs = read_logs(data, frame=pl.DataFrame(columns))
    train, validation, test = map(logs.split, ("train", "validation", "test"))
    for kind in ("density", "neighbours", "polynomial"):
        started = time.process_time()
        guardian = Guardian.fit(GuardConfig(kind=kind), logs.schema, train, validation)
        fitted = time.process_time()
        flagged = (~pick(guardian(test.obs), test.action)).float().mean()
        rate = test.n_rows / (time.process_time() - fitted)
        print(f"{kind}: fit {fitted - started:.1f} s, {rate:,.0f} rows/s, flags {flagged:.3%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3_000_000)
