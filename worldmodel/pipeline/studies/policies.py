"""`study policies`: the true value of the default controller, on logs of several kinds."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from matplotlib.figure import Figure

from worldmodel import saved
from worldmodel.pipeline.config import Config, load_config
from worldmodel.pipeline.runner import run_stages
from worldmodel.pipeline.studies.common import QUIET, Options, Record, gather, publish, spread
from worldmodel.pipeline.truth import baselines, true_value
from worldmodel.processes.env import distractor_names

SEEDS = 5
UNIFORM = {"process.random": 1.0}
DISTRACTED = {
    "process.distractors": 40,
    "data.observations": [*load_config("sepsis", {}).data.observations, *distractor_names(40)],
}
SETUPS: dict[str, tuple[str, dict[str, Any]]] = {
    "sepsis-uniform": ("sepsis", UNIFORM),
    "sepsis": ("sepsis", {}),
    "sepsis-2000": ("sepsis", {"process.episodes": 2000, "process.random": 0.3}),
    "sepsis-hidden": (
        "sepsis",
        UNIFORM | {"data.observations": ["heart_rate", "blood_pressure", "oxygen"]},
    ),
    "icu-sepsis": ("icu-sepsis", {}),
    "gymic": ("gymic", {}),
    "sepsis-distracted": ("sepsis", UNIFORM | DISTRACTED | {"model.width": 16, "model.memory": 8}),
    "sepsis-200": ("sepsis", {"process.episodes": 200}),
    "icu-sepsis-200": ("icu-sepsis", {"process.episodes": 200}),
    "gymic-200": ("gymic", {"process.episodes": 200}),
}
OURS, BEFORE, RIVAL = "worldmodel", "before fine-tuning", "fine-tuned by weighted IS"
RIVALLED = {"sepsis", "sepsis-2000", "icu-sepsis"}
"""The logs that also try the other objective that needs no annotations."""


class Job(NamedTuple):
    setup: str
    seed: int


def config_of(job: Job, gymic: Path | None) -> Config:
    preset, settings = SETUPS[job.setup]
    checkout = {"process.path": str(gymic)} if preset == "gymic" else {}
    return load_config(preset, settings | checkout | QUIET | {"seed": job.seed})


def jobs(options: Options) -> list[Job]:
    """Seed by seed, so that a study that is stopped early is still balanced."""
    setups = [name for name, (preset, _) in SETUPS.items() if options.gymic or preset != "gymic"]
    return [Job(setup, seed) for seed in range(options.seeds or SEEDS) for setup in setups]


def replicate(job: Job, options: Options) -> list[Record]:
    config = config_of(job, options.gymic)
    tunings: dict[str, dict[str, str]] = {BEFORE: {}, OURS: {}}
    if job.setup in RIVALLED:
        tunings[RIVAL] = {"objective": "wis"}
    assert config.process
    table, values = config.process.simulate(job.seed), {}
    with tempfile.TemporaryDirectory() as scratch:
        run_stages(config, folder := Path(scratch), "model", frame=table)
        for label, settings in tunings.items():
            config.finetune.update(settings)
            stage = "controller" if label == BEFORE else "finetune"
            run_stages(config, folder, stage, overwrite=True, frame=table)
            values[label] = true_value(config, saved.load_run(folder).policy)["true_value"]
    if job.seed == 0:
        values = baselines(config.process) | values
    return [job._asdict() | {"policy": name, "value": value} for name, value in values.items()]


def run(options: Options) -> str:
    records = gather(replicate, jobs(options), options)
    # benchmarks/peers.py leaves the records of other libraries here.
    peers = [pl.read_json(path) for path in sorted(options.out.glob("peers/*.json"))]
    records = pl.concat([records, *peers], how="diagonal_relaxed")
    text = publish(options.out, [tabulate(records), gains(records)], {"values": figure(records)})
    return text if options.gymic else f"{text}\n\nGYMIC was left out. Add --gymic CHECKOUT."


def tabulate(records: pl.DataFrame) -> pl.DataFrame:
    """The mean, the standard deviation and the number of seeds, for each policy on each logs."""
    cells = records.group_by("setup", "policy", maintain_order=True).agg("value")
    text = pl.Series([spread(values) for values in cells["value"].to_list()])
    return cells.with_columns(value=text).pivot("policy", index="setup").fill_null("")


def gains(records: pl.DataFrame) -> pl.DataFrame:
    """What fine-tuning adds, paired by seed."""
    before = records.filter(policy=BEFORE).select("setup", "seed", before="value")
    tuned = records.filter(pl.col("policy").is_in([OURS, RIVAL]))
    paired = tuned.join(before, on=["setup", "seed"], maintain_order="left")
    gain = pl.col("value") - pl.col("before")
    return paired.group_by("setup", "policy", maintain_order=True).agg(
        gain.mean().alias("gain from fine-tuning"),
        (gain.std() / gain.count().sqrt()).alias("standard error"),
    )


def figure(records: pl.DataFrame) -> Figure:
    setups = records.partition_by("setup", as_dict=True)
    drawn = Figure(figsize=(10, 2.2 * -(-len(setups) // 3)), layout="constrained")
    for i, ((name,), part) in enumerate(setups.items()):
        axes = drawn.add_subplot(-(-len(setups) // 3), 3, i + 1, title=str(name))
        axes.plot(part["value"], part["policy"], "o", alpha=0.6)
        axes.invert_yaxis()
    drawn.supxlabel("True value of each seed")
    return drawn
