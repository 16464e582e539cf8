"""`study width`: does a wider core predict better or worse beyond its training length?

The process is linear, with two hidden modes and the impulse response (0.9^t + (-0.6)^t) / 2.
Its output is measured with noise, so a good prediction needs the history.
"""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from matplotlib.figure import Figure

from worldmodel.dynamics.model import WorldModel
from worldmodel.logs.config import DataConfig
from worldmodel.logs.reading import read_logs
from worldmodel.pipeline.fitting import Fitting
from worldmodel.pipeline.parts import fit_model
from worldmodel.pipeline.studies.common import Options, Record, gather, publish
from worldmodel.simulator import Simulator
from worldmodel.tuples import take

SEEDS, TRAINED, TESTED, NOISE, SAMPLES = 3, 10, 60, 0.5, 32
DATA = {
    "episode": "episode",
    "timing": "observe_then_act",
    "observations": ["output"],
    "actions": {"push": "categorical"},
    "reward": "push",
    "terminated": "ended",
}


class Job(NamedTuple):
    core: str
    memory: int
    init_scale: float
    seed: int


def simulate(episodes: int, steps: int, seed: int) -> pl.DataFrame:
    """Logs of random pushes. `exact` is the output without its noise."""
    rng, lag = np.random.default_rng(seed), np.arange(steps)[None] - np.arange(steps)[:, None] - 1
    push = rng.choice([-1.0, 1.0], (episodes, steps))
    exact = push @ np.where(lag < 0, 0, (0.9 ** abs(lag) + (-0.6) ** abs(lag)) / 2)
    output = exact + rng.normal(0, NOISE, exact.shape)
    columns = {"episode": np.indices(push.shape)[0], "push": push, "exact": exact, "output": output}
    return pl.DataFrame({n: c.ravel() for n, c in columns.items()}).with_columns(ended=False)


@torch.no_grad()
def errors_by_step(model: WorldModel, table: pl.DataFrame) -> np.ndarray:
    """[steps - 1] The squared error of the mean prediction of the next exact output."""
    columns, (feature,) = table.to_dict(), model.schema.features
    episodes = read_logs(DataConfig.model_validate(DATA), frame=table).episodes
    episodes.obs.copy_(model.schema.encode(columns))
    rows = (~episodes.is_last).nonzero()[:, 0]
    state, action = take(model.encoder(episodes), rows), episodes.action[rows]
    drawn = np.stack(
        [Simulator(model).imagine(state, action).state.known[:, 0].numpy() for _ in range(SAMPLES)]
    )
    drawn = feature.decode(drawn)
    error = (drawn.mean(0) - table["exact"].to_numpy()[rows + 1]) ** 2
    return (error - drawn.var(0, ddof=1) / SAMPLES).reshape(len(episodes), -1).mean(0)


def replicate(job: Job, options: Options) -> list[Record]:
    torch.manual_seed(job.seed)
    logs = read_logs(DataConfig.model_validate(DATA), job.seed, simulate(1500, TRAINED, job.seed))
    section = {"core": job.core, "memory": job.memory, "init_scale": job.init_scale}
    section |= {"width": 32, "prototypes": 32, "trainer": {"enable_progress_bar": False}}
    with tempfile.TemporaryDirectory() as scratch:
        model = fit_model(Fitting("model", section, "", Path(scratch)), logs, logs.splits)
    errors = errors_by_step(model, simulate(100, TESTED, 1000 + job.seed))
    parts = {"within": errors[: TRAINED - 1], "beyond": errors[TRAINED - 1 :]}
    return [job._asdict() | {name: max(0, part.mean()) ** 0.5 for name, part in parts.items()}]


def run(options: Options) -> str:
    settings = [("none", 4, 1.0)] + [
        (core, memory, scale)
        for core in ("gru", "lstm", "ssm")
        for scale in (0.1, 1.0)
        for memory in (4, 32, 256)
    ]
    jobs = [Job(*own, seed) for seed in range(options.seeds or SEEDS) for own in settings]
    figures = pl.col("within", "beyond")
    table = (
        gather(replicate, jobs, options)
        .group_by("core", "init_scale", "memory", maintain_order=True)
        .agg(figures.mean(), figures.std().name.suffix("_sd"))
    )
    drawn = Figure(figsize=(6.5, 4), layout="constrained")
    axes = drawn.subplots()
    for (core, scale), part in table.partition_by("core", "init_scale", as_dict=True).items():
        label = f"{core}, initial scale {scale}"
        axes.errorbar(
            part["memory"], part["beyond"], part["beyond_sd"].fill_null(0), fmt="o-", label=label
        )
    axes.set(xscale="log", xlabel="Size of the memory", ylabel="Error beyond the training length")
    axes.legend()
    return publish(options.out, [table], {"width": drawn})
