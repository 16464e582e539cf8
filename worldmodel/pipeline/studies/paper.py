"""`study paper`: the experiments of Bhoj, Eshragh and Li, on GYMIC's grid or else on `sepsis`."""

import shutil
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
from filelock import FileLock

from evaluation.annotations import Notes
from evaluation.augmented import Augmented
from evaluation.behaviour import behaviour
from evaluation.estimators import cwpdis, weighted_mean
from evaluation.evidence import Evidence
from worldmodel import __version__, saved
from worldmodel.beliefs import Beliefs
from worldmodel.pipeline import sources
from worldmodel.pipeline.config import Config, load_config
from worldmodel.pipeline.folder import atomically
from worldmodel.pipeline.runner import run_stages
from worldmodel.pipeline.studies import paper_tables, policies
from worldmodel.pipeline.studies.common import (
    QUIET,
    Options,
    Record,
    gather,
    publish,
    shared_stages,
)
from worldmodel.pipeline.studies.online import train_online
from worldmodel.pipeline.truth import baselines, memoryless_value, true_value

SEEDS, SWEPT_SEEDS, EPISODES = 5, 2, 20_000
SCORED = 0.4
"""The share of a true value's usual episodes that each set-up is scored on."""
ROLLOUTS, DRAWS = 2000, 200


class Setup(NamedTuple):
    label: str
    stage: str
    """The one that it runs, on copies of those before it."""
    settings: dict[str, Any]
    annotated: float = 0.0
    """The share of the episodes."""
    bias: float | None = None
    """The mean of the annotations' standard normal error, if they have one."""


def _counterfactual(label: str, annotated: float, bias: float | None = None) -> Setup:
    return Setup(label, "finetune", {"finetune.objective": "c_pdis"}, annotated, bias)


COMPARED = {
    "two-stage": Setup("No fine-tuning", "controller", {}),
    "wis": Setup("Weighted IS", "finetune", {"finetune.objective": "wis"}),
    "cf-2000": _counterfactual("Counterfactual IS, perfect", 0.1),
    "bias+2": _counterfactual("Counterfactual IS, N(2, 1)", 0.1, 2),
    "dr": Setup("Doubly robust (the default)", "finetune", {}),
    "online": Setup("Online DDQN", "online", {}),
    "cql": Setup("CQL", "controller", {"controller.class_path": "CQL"}),
    "iql": Setup("IQL", "controller", {"controller.class_path": "IQL"}),
}
SWEPT = {
    **{f"cf-{n}": _counterfactual("", n / EPISODES) for n in (5000, 10_000, 15_000, 20_000)},
    **{f"bias{bias:+}": _counterfactual("", 0.1, bias) for bias in (-6, -2, 6)},
}
SETUPS = COMPARED | SWEPT


class Job(NamedTuple):
    process: str
    setup: str
    seed: int


def config_of(job: Job, gymic: Path | None, settings: dict[str, Any]) -> Config:
    own: dict[str, Any] = policies.UNIFORM
    if job.process == "gymic-grid":
        checkout = {"process.path": str(gymic)}
        own = checkout | {"data.context": load_config("gymic", checkout).data.context}
    # The paper has no guard.
    same = {"seed": job.seed, "process.episodes": EPISODES, "guard": False}
    return load_config(job.process, own | QUIET | same | settings)


def _shared(job: Job, options: Options) -> tuple[Path, pl.DataFrame, pl.DataFrame]:
    """The folder of a seed's two-stage run, its logs and its annotations. They are made once."""
    config, name = config_of(job, options.gymic, {}), f"{job.process}-{job.seed}"
    logs, notes = (options.out / "logs" / __version__ / f"{name}{end}.pq" for end in ("", "-notes"))
    assert config.process
    logs.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(logs.with_suffix(".making")):
        if not logs.exists():
            table = config.process.simulate(job.seed)
            with atomically(logs) as first, atomically(notes) as second:
                table.write_parquet(first)
                config.process.replay(table, job.seed).write_parquet(second)
    table = pl.read_parquet(logs)
    folder = shared_stages(config, name, ["model", "controller"], table, options)
    return folder, table, pl.read_parquet(notes)


@torch.no_grad()
def estimates(config: Config, table: pl.DataFrame, run: saved.Run) -> dict[str, list[float]]:
    """The policy's value by each estimator, in draws of `ROLLOUTS` episodes of the test split."""
    logs = sources.read(config, table)
    test = Beliefs.of(run.model, logs.split("test"), config.discount)
    policy, n = test.apply(run.policy.rule), len(test.episodes)
    # No fitted value takes part, so annotations count as they were given, as in the paper.
    evidence = Evidence(test, policy, behaviour(test, (0.25, 1.0)), 0 * policy, 0 * policy)
    drawn = torch.randint(n, (DRAWS, ROLLOUTS))
    counts = torch.zeros(DRAWS, n).scatter_add(1, drawn, torch.ones(drawn.shape)).double()
    nothing = torch.full((logs.episodes.n_rows, policy.shape[1]), torch.nan)
    notes = Notes(nothing if logs.annotations is None else logs.annotations, follow_logged=False)
    augmented = Augmented(evidence, notes)
    found = {
        "weighted": cwpdis(evidence.trajectories(limited=False), counts),
        "counterfactual": weighted_mean(augmented.returns(), None, counts),
        "weighted counterfactual": augmented.normalised(counts),
    }
    return {name: values[values.isfinite()].tolist() for name, values in found.items()}


def replicate(job: Job, options: Options) -> list[Record]:
    setup, (shared, table, notes) = SETUPS[job.setup], _shared(job, options)
    record = job._asdict() | {"policy": setup.label, "bias": setup.bias}
    record["annotations"] = count = round(setup.annotated * len(notes))
    settings, rng, started = dict(setup.settings), np.random.default_rng(job.seed), time.monotonic()
    torch.manual_seed(job.seed)
    if setup.stage == "online":
        process = config_of(job, options.gymic, {}).process
        assert process
        choose = train_online(process, saved.load_model(shared / "model").schema, job.seed)
        seconds = time.monotonic() - started
        return [record | {"seconds": seconds, "value": memoryless_value(process, choose, SCORED)}]

    reused = ["model"] if setup.stage == "controller" and settings else ["model", "controller"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "run"
        for stage in reused:
            shutil.copytree(shared / stage, folder / stage)
        shutil.copy(shared / "config.yaml", folder)
        if count:
            error = 0 if setup.bias is None else rng.normal(setup.bias, 1, count)
            notes = notes.sample(fraction=1.0, shuffle=True, seed=job.seed).head(count)
            settings["data.annotations"] = path = Path(scratch) / "notes.parquet"
            notes.with_columns(value=notes["value"] + error).write_parquet(path)
        config = config_of(job, options.gymic, settings)
        if setup.stage not in reused:
            run_stages(config, folder, setup.stage, frame=table)
        timings = [float(path.read_text()) for s in reused for path in shared.glob(f"{s}.seconds")]
        run = saved.load_run(folder)
        record |= {
            "seconds": time.monotonic() - started + sum(timings),
            "value": true_value(config, run.policy, SCORED)["true_value"],
        }
        return [record | (run.tuning or {}) | (estimates(config, table, run) if run.tuning else {})]


def run(options: Options) -> str:
    process, seeds = "gymic-grid" if options.gymic else "sepsis", range(options.seeds or SEEDS)
    jobs = [Job(process, setup, seed) for setup in COMPARED for seed in seeds]
    jobs += [Job(process, setup, seed) for seed in seeds[:SWEPT_SEEDS] for setup in SWEPT]
    records = gather(replicate, jobs, options)
    # Without annotations the two objectives are one function, so one run serves both rows.
    same = {"setup": pl.lit("cf-0"), "policy": pl.lit("Counterfactual IS, no annotations")}
    records = pl.concat([records, records.filter(setup="wis").with_columns(**same)])
    if options.gymic:
        # The same jobs as in `study policies`, whose records are reused if it shares the folder.
        others = gather(policies.replicate, [policies.Job("gymic", s) for s in seeds], options)
        named = {policies.OURS: "The defaults, on 46 features"}
        others = others.filter(pl.col("policy") != policies.BEFORE).with_columns(
            pl.col("policy").replace(named)
        )
    else:
        own = config_of(jobs[0], None, {}).process
        assert own
        found = baselines(own)
        others = pl.DataFrame({"policy": list(found), "value": list(found.values())})
    others = others.filter(pl.col("policy") != "logged").select("policy", "value")
    return publish(options.out, *paper_tables.describe(records, others))
