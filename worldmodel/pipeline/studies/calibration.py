"""`study calibration`: on fresh logs, judge each target and compare with its true value.

The table's propensities are withheld, so they are always estimated.
"""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evaluation import targets
from evaluation.annotations import Notes
from evaluation.estimators import Trajectories, wdr
from evaluation.judge import judge
from evaluation.requests import log_need, most_needed
from evaluation.spans import Spans
from worldmodel import saved
from worldmodel.logs.episodes import Episodes
from worldmodel.logs.reading import read_logs
from worldmodel.networks import pick
from worldmodel.pipeline.config import Config, load_config
from worldmodel.pipeline.examination import cross_fitted
from worldmodel.pipeline.runner import run_stages
from worldmodel.pipeline.studies.calibration_tables import figure, summarise, tabulate
from worldmodel.pipeline.studies.common import QUIET, Options, Record, gather, publish
from worldmodel.processes import ProcessConfig, sepsis

LOGGED_RANDOM = {"sepsis": 0.3, "icu-sepsis": 0.0}
ANNOTATED_SHARE = 0.1
RESAMPLES = 1000
SIZES = [3000, 1000]
SEEDS, LEARNED_EVERY = 10, 4
"""A learned target costs as much as all the given ones together, so it gets fewer seeds."""


class Job(NamedTuple):
    process: str
    episodes: int
    learned: bool
    seed: int

    @property
    def config(self) -> Config:
        settings = {
            "seed": self.seed,
            "process.episodes": self.episodes,
            "process.random": LOGGED_RANDOM[self.process],
            "data.propensity": None,
            "evaluate.resamples": RESAMPLES,
        }
        return load_config(self.process, settings | QUIET)


def run(options: Options) -> str:
    jobs = [
        Job(process, episodes, learned, seed)
        for seed in range(options.seeds or SEEDS)
        for process in LOGGED_RANDOM
        for episodes in SIZES
        for learned in ([False, True] if seed % LEARNED_EVERY == 0 else [False])
    ]
    records = gather(replicate, jobs, options)
    table = tabulate(records)
    return publish(options.out, [table, summarise(records)], {"coverage": figure(table)})


def given_targets(process: ProcessConfig) -> dict[str, NDArray]:
    """Each policy [S, A] that the study judges without learning it."""
    logged = process.logging_policy()
    if process.name == "sepsis":
        return {
            "logged": logged,
            "50% random": process.clinician(0.5),
            "20% random": process.clinician(0.2),
            "10% random": process.clinician(0.1),
            "noiseless": process.clinician(0.0),
            "optimum": sepsis.stationary_optimum(),
        }
    q, each = process.process.action_values(None)[0], np.eye(logged.shape[1])
    best, worst = each[q.argmax(1)], each[np.where(logged > 0, q, np.inf).argmin(1)]
    return {
        "logged": logged,
        "10% random": process.clinician(0.1),
        "10% worst": 0.9 * logged + 0.1 * worst,
        "10% optimal": 0.9 * logged + 0.1 * best,
        "30% optimal": 0.7 * logged + 0.3 * best,
    }


def replicate(job: Job, options: Options) -> list[Record]:
    with tempfile.TemporaryDirectory() as scratch, torch.random.fork_rng([]):
        torch.manual_seed(job.seed)
        config = job.config
        assert config.process
        judged = _learned if job.learned else _given
        records = judged(config, config.process, Path(scratch))
    logged = config.process.process.value(config.process.logging_policy())
    return [job._asdict() | {"logged_truth": logged} | record for record in records]


def _record(target: str, annotations: str, truth: float, results: dict[str, Any]) -> Record:
    figures = {name: results["estimates"][name] for name in ("wdr", "wis", "is", "c_pdis")}
    figures["primary"] = results["policy"]
    return {
        "target": target,
        "annotations": annotations,
        "truth": truth,
        "verdict": results["verdict"],
    } | {
        f"{name}_{key}": estimate[key]
        for name, estimate in figures.items()
        for key in ("value", "low", "high")
    }


def _learned(config: Config, process: ProcessConfig, folder: Path) -> list[Record]:
    run_stages(config, folder)
    results = saved.read_json(folder / "results.json")
    return [_record("learned", "none", results["true_value"], results)]


def _given(config: Config, process: ProcessConfig, folder: Path) -> list[Record]:
    seed, (table, states) = config.seed or 0, process.simulate_with_states(config.seed or 0)
    logs = read_logs(config.data, seed, table)
    episodes, fitted = logs.episodes, cross_fitted(config, logs, folder)
    propensity, records = torch.tensor(table["propensity"].to_numpy()), []
    for name, policy in given_targets(process).items():
        chances, truth = torch.from_numpy(policy[states]), process.process.value(policy)
        q = torch.from_numpy(process.process.action_values(policy)[episodes.step, states])
        target = targets.given(chances.float())
        examiner = fitted.informed_by(target)
        values = examiner.fit([target])
        (evidence,) = examiner.evidence([target], values)
        record = _record(name, "none", truth, judge(evidence, None, RESAMPLES, seed))
        records.append(record | {"oracle_value": _oracle(episodes, chances, propensity, q)})

        exact = q.float().scatter(1, episodes.action[:, None], torch.nan)
        need = log_need(evidence.logs, evidence.policy, evidence.behaviour)
        budget = round(ANNOTATED_SHARE * len(exact))
        for kind, marked in _annotations(
            name, exact, most_needed(evidence.logs, need, None, budget), budget
        ).items():
            notes = Notes(marked, follow_logged=False)
            (evidence,) = examiner.evidence([target], examiner.refine(target, values, notes))
            records.append(_record(name, kind, truth, judge(evidence, notes, RESAMPLES, seed)))
    return records


def _annotations(
    target: str, exact: Tensor, chosen: tuple[Tensor, Tensor], budget: int
) -> dict[str, Tensor]:
    """The annotations [N, A] that a target is also judged with."""

    def only(row: Tensor, action: Tensor) -> Tensor:
        return torch.full_like(exact, torch.nan).index_put((row, action), exact[row, action])

    row = torch.randperm(len(exact))[:budget]
    at_random = only(row, (torch.rand_like(exact) * exact.isfinite())[row].argmax(1))
    if target in ("logged", "50% random", "10% worst"):
        return {"biased": at_random + 2 + torch.randn_like(exact)}
    partial = {"random": at_random, "chosen": only(*chosen)}
    return {
        "noiseless": partial | {"all": exact},
        "optimum": {"all": exact},
        "30% optimal": partial,
    }.get(target, {})


def _oracle(episodes: Episodes, policy: Tensor, propensity: Tensor, q: Tensor) -> float:
    """WDR given the true Q and the true propensities."""
    log_ratio = (pick(policy, episodes.action) / propensity).log()
    values = episodes.reward[:, 0].double(), pick(q, episodes.action), (policy * q).sum(-1)
    return float(wdr(Trajectories(log_ratio, *values, 1.0, Spans(episodes.lengths))))
