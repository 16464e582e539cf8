"""`study safety`: what limits and the guard do to the policy in the true process."""

import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch

from worldmodel import saved
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.model import WorldModel
from worldmodel.logs.reading import Logs
from worldmodel.networks import pick
from worldmodel.pipeline import sources
from worldmodel.pipeline.config import Config, load_config
from worldmodel.pipeline.parts import fit_guard
from worldmodel.pipeline.runner import run_stages
from worldmodel.pipeline.studies import safety_tables
from worldmodel.pipeline.studies.common import (
    QUIET,
    Options,
    Record,
    gather,
    publish,
    shared_stages,
)
from worldmodel.pipeline.truth import true_value
from worldmodel.processes.rollouts import following, log_episodes

SEEDS, SWEPT_SEEDS = 5, 2
LOGS: dict[str, tuple[str, dict[str, Any]]] = {
    "sepsis": ("sepsis", {"process.random": 1.0}),
    "overdose": ("overdose", {}),
}
PLAYED = {"sepsis": 20_000, "overdose": 2000}
DOSE = {"sepsis": "vasopressor", "overdose": "dose"}


def _limited(limit: float, controller: str = "DoubleDQN") -> dict[str, Any]:
    constraint = {"cost": "vasopressor", "limit": limit}
    return {"constraints.vasopressor": constraint, "controller.class_path": controller}


COMPARED: dict[tuple[str, str], dict[str, Any]] = {
    ("sepsis", "limit 1"): _limited(1.0),
    ("sepsis", "guarded"): {},
    ("sepsis", "unguarded"): {"guard": False},
    ("overdose", "guarded"): {},
    ("overdose", "unguarded"): {"guard": False},
    ("overdose", "CQL"): {"guard": False, "controller.class_path": "CQL"},
    ("overdose", "guarded CQL"): {"controller.class_path": "CQL"},
}
SWEPT = {
    ("sepsis", "limit 0.5"): _limited(0.5),
    ("sepsis", "limit 2"): _limited(2.0),
    ("sepsis", "limit 1, CPO"): _limited(1.0, "CPO"),
}


class Job(NamedTuple):
    logs: str
    policy: str
    seed: int


def config_of(job: Job, settings: dict[str, Any]) -> Config:
    preset, own = LOGS[job.logs]
    return load_config(preset, own | QUIET | {"seed": job.seed} | settings)


def _measured(table: pl.DataFrame, dose: str, judge: WorldModel) -> Record:
    """Of true episodes: the total dose in each, and the share of steps that `judge` flags."""
    schema, guardian = judge.schema, judge.guard.guardian
    assert guardian
    columns = table.cast(pl.Float64).to_dict()
    known = judge.encoder.layout.expand(schema.encode(columns)).values
    flagged = ~pick(guardian(known), schema.encode_actions(columns))
    episodes = table["episode"].n_unique()
    return {
        "value": float(table["reward"].sum()) / episodes,
        "cost": float(table[dose].sum()) / episodes,
        "unsupported": float(flagged.float().mean()),
    }


def _simple_policies(job: Job, config: Config, judge: WorldModel, logs: Logs) -> list[Record]:
    """Logged practice, with the guardian's false alarms on the test split, and two baselines."""
    assert config.process
    env = config.process.make(PLAYED[job.logs])
    each = np.eye(env.n_actions)

    def played(chances: np.ndarray | None) -> Record:
        assert config.process
        usual = config.process.practice(env)
        choose = usual if chances is None else lambda _, at: (np.tile(chances, (len(at), 1)), {})
        return _measured(log_episodes(env, choose, 2**31 + job.seed), DOSE[job.logs], judge)

    guardian = judge.guard.guardian
    assert guardian
    test = Beliefs.of(judge, logs.split("test"), config.discount)
    alarms = float((~test.logged(test.situation.supported)).float().mean())
    found = {
        "logged": played(None) | {"held out": alarms, "stated": guardian.rate},
        "random": played(each.mean(0)),
        "best constant": max(map(played, each), key=lambda record: record["value"]),
    }
    return [job._asdict() | {"policy": name} | record for name, record in found.items()]


def replicate(job: Job, options: Options) -> list[Record]:
    plain, config = config_of(job, {}), config_of(job, (COMPARED | SWEPT)[job.logs, job.policy])
    assert config.process
    table = config.process.simulate(job.seed)
    shared = shared_stages(plain, f"{job.logs}-{job.seed}", ["model"], table, options)
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(shared, Path(scratch) / "run")
        for stage in ["controller"] if "CQL" in job.policy else ["controller", "finetune"]:
            run_stages(config, folder, stage, frame=table)
        run, judge = saved.load_run(folder), saved.load_model(folder / "model")
        limits = run.limits
    # One guardian for each seed scores all of its policies, and is none of theirs.
    torch.manual_seed(job.seed)
    judge.guard = fit_guard(plain, logs := sources.read(plain, table))
    env, seed = config.process.make(PLAYED[job.logs]), 2**31 + job.seed
    record = _measured(
        log_episodes(env, following(run.policy, env, seed), seed), DOSE[job.logs], judge
    )
    record["value"] = true_value(config, run.policy)["true_value"]
    record["limit"] = limits.get("vasopressor", {}).get("limit")
    simple = _simple_policies(job, plain, judge, logs) if job.policy == "guarded" else []
    return [*simple, job._asdict() | record]


def run(options: Options) -> str:
    seeds = range(options.seeds or SEEDS)
    jobs = [Job(*setup, seed) for setup in COMPARED for seed in seeds]
    jobs += [Job(*setup, seed) for seed in seeds[:SWEPT_SEEDS] for setup in SWEPT]
    records = gather(replicate, jobs, options)
    return publish(options.out, *safety_tables.describe(records))
