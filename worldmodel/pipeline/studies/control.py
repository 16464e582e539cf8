"""`study control`: learned controllers against the best PID and the optimum, in true processes."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import polars as pl
import torch
from torch import Tensor

from worldmodel.continuous.saved import ContinuousRun
from worldmodel.pipeline.config import load_config
from worldmodel.pipeline.driving import deployed, runs_to_score, scored
from worldmodel.pipeline.runner import run_stages
from worldmodel.pipeline.studies.common import QUIET, Options, Record, gather, publish, spread
from worldmodel.processes import ProcessConfig, plant, ventilator
from worldmodel.processes.driven import Drive, Driven, Signals
from worldmodel.training import minimise

SEEDS, SCORING_SEED = 5, 2**31
SETUPS = ("balloon", "delay", "family", "plant")
UPDATES = {"ventilator": 600, "plant": 200}
SETPOINTS = plant.LIMIT - torch.arange(0.25, 6, 0.25)
GAINS, RESETS = [1.0, 2, 3, 4, 5, 6, 7, 8, 10], [4.0, 6, 8, 10, 14, 20, 30]


class Job(NamedTuple):
    setup: str
    seed: int
    """-1 for the reference policies, which need no logs."""


def _runs(process: ProcessConfig, copies: int = 1) -> Driven:
    """The runs that score every policy, this many times over."""
    n = runs_to_score(process)
    if process.name == "plant":
        return plant.Reactors(n, SCORING_SEED, copies=copies)
    return process.driven(n * copies, SCORING_SEED)


def _record(process: ProcessConfig, played: Signals) -> Record:
    played = scored(process, played)
    record = {"reward": float(played["reward"].mean())}
    if "excess" in played:
        above = float((played["excess"] > 0).double().mean())
        record |= {"hottest": float(played["excess"].max()) + plant.LIMIT, "above": above}
    return record


def _best(process: ProcessConfig, grid: Tensor, make: Callable[..., Drive]) -> Record:
    """Of the settings [G, ...] that keep the limit, if any do, the one that earns most."""
    n, records = runs_to_score(process), []
    for part in grid.double().split(128):
        played = _runs(process, len(part)).play(make(*part.repeat_interleave(n, 0).T))
        each = zip(*(values.split(n) for values in played.values()), strict=True)
        records += [_record(process, dict(zip(played, own, strict=True))) for own in each]
    return max(records, key=lambda record: (-record.get("above", 0), record["reward"]))


def _optimum(process: ProcessConfig) -> Record:
    """Each run's best actions, by gradients through the true equations. They know each run's
    hidden settings and future, so no controller can do better."""
    runs = _runs(process)
    plan = torch.nn.ParameterList([torch.full((runs_to_score(process), runs.steps), 0.15).double()])

    def play() -> Signals:
        actions = runs.at_effort(plan[0].clamp(1e-9, 1 - 1e-9)).unbind(1)
        return _runs(process).play(lambda _, step: actions[step])

    def loss(_: object) -> Tensor:
        plan[0].data.clamp_(2e-9, 1 - 2e-9)
        played = scored(process, play())
        over = played.get("excess", torch.zeros(())).clamp(min=0)
        return (0.05 * over.square() - played["reward"]).sum()

    minimise(loss, range(UPDATES[process.name]), plan, 0.04, weight_decay=0.0)
    with torch.no_grad():
        return _record(process, play())


def _references(process: ProcessConfig) -> dict[str, Record]:
    n, levels = runs_to_score(process), torch.linspace(0, 100, 101)[:, None]
    if process.name == "plant":
        grid, make = torch.cartesian_prod(SETPOINTS, *map(torch.tensor, (GAINS, RESETS))), plant.pi
        logged = process.driven(n, SCORING_SEED).play(plant.practice(_runs(process).steps, 0, n))
    else:
        grid, make = torch.cartesian_prod(*[torch.tensor(ventilator.GAINS)] * 2), ventilator.pid  # type: ignore[assignment]
        logged = _runs(process, 100).play(ventilator.practice(100 * n, SCORING_SEED))
    torch.manual_seed(0)
    return {
        "logged": _record(process, logged),
        "random": _record(process, _runs(process, 20).play(lambda *_: 100 * torch.rand(20 * n))),
        "best constant": _best(process, levels, lambda level: lambda *_: level),
        "best PID": _best(process, grid, make),
        "optimum": _optimum(process),
    }


def replicate(job: Job, options: Options) -> list[Record]:
    is_plant = job.setup == "plant"
    settings = (
        QUIET | {"seed": max(0, job.seed)} | ({} if is_plant else {"process.lung": job.setup})
    )
    config = load_config("plant" if is_plant else "ventilator", settings)
    process = config.process
    assert process
    if job.seed < 0:
        found = _references(process)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            table, found = process.simulate(job.seed), {}
            for stage in ("model", "controller", "finetune"):
                run_stages(config, Path(scratch), stage, frame=table)
            for name, stage in (("before fine-tuning", "controller"), ("worldmodel", "finetune")):
                policy = ContinuousRun.open(Path(scratch), stage).policy
                played = _runs(process).play(deployed(policy, runs_to_score(process)))
                found[name] = _record(process, played)
    return [job._asdict() | {"policy": name} | record for name, record in found.items()]


def describe(records: pl.DataFrame) -> pl.DataFrame:
    """A lung's score is its mean absolute error. The plant's is its regret, in points of yield."""

    def of(policy: str) -> pl.Expr:
        return pl.col("reward").filter(pl.col("policy") == policy).first().over("setup")

    reward, is_plant = pl.col("reward"), pl.col("setup") == "plant"
    score = pl.when(is_plant).then(100 * (of("optimum") - reward)).otherwise(-reward)
    closed = (reward - of("best PID")) / (of("optimum") - of("best PID"))
    table = records.with_columns(score=score, closed=closed)
    table = table.group_by("setup", "policy", maintain_order=True).agg(
        pl.col("score").alias("error or regret"),
        pl.col("closed").alias("share of the gap closed"),
        pl.col("closed").min().alias("in the worst seed"),
        pl.col("hottest").max(),
        (100 * pl.col("above").max()).alias("% of steps too hot"),
    )
    lists = pl.col(pl.List(pl.Float64)).map_elements(spread, return_dtype=pl.String)
    return table.with_columns(lists)


def run(options: Options) -> str:
    jobs = [Job(setup, seed) for setup in SETUPS for seed in range(-1, options.seeds or SEEDS)]
    return publish(options.out, [describe(gather(replicate, jobs, options))], {})
