"""Free-running error on held-out logs, over seeds: python benchmarks/free_running.py CONFIG [SEEDS]

The config is one of continuous control. Only the world model is fitted.
"""

import sys
import tempfile
from pathlib import Path

import worldmodel
from worldmodel.continuous.forecasts import forecast
from worldmodel.continuous.recording import Recording
from worldmodel.pipeline import sources
from worldmodel.pipeline.config import load_config
from worldmodel.pipeline.runner import run_stages
from worldmodel.pipeline.studies.common import spread

KEYS = ("model", "linear", "persistence", "coverage")


def replicate(path, seed):
    config = load_config(path, {"seed": seed})
    with tempfile.TemporaryDirectory() as scratch:
        run_stages(config, Path(scratch), "model")
        model, logs = worldmodel.load(scratch).model, sources.read(config)
    splits = (
        Recording.of(model.memory, logs.episodes, logs.rows(name), logs.schema.series)
        for name in logs.splits._fields
    )
    print(seed, found := forecast(model, *splits).overall(), flush=True)
    return found


if __name__ == "__main__":
    found = [replicate(sys.argv[1], seed) for seed in range(int([*sys.argv, 5][2]))]
    print({key: spread([own[key] for own in found]) for key in KEYS})
