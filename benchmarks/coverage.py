"""How often a run's interval covers its true value, over fresh test splits of the same size.

    python benchmarks/coverage.py RUN [RUN ...] [--replications 50]

Each RUN is a finished run of a preset. Its policy stays fixed, so the figures describe the
evaluation alone. Each test split is judged with logged propensities and with estimated ones.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import torch

import worldmodel
from evaluation.behaviour import behaviour, calibrate
from evaluation.evidence import Evidence
from evaluation.examiner import Examiner
from evaluation.judge import compare
from evaluation.targets import learned
from worldmodel.beliefs import Beliefs
from worldmodel.logs.reading import read_logs
from worldmodel.pipeline import sources
from worldmodel.pipeline.config import load_config
from worldmodel.progress import track


@torch.no_grad()
def replicate(folder: Path, replications: int) -> dict[str, list]:
    run, config = worldmodel.load(folder), load_config(folder / "config.yaml", {})
    torch.manual_seed(0)
    logs = sources.read(config)
    examiner = Examiner(logs.episodes, [(run.model, logs.splits)], config.discount, run.critic)
    target = learned(run.rule)
    (q,) = examiner.deflate(target, examiner.fit([target], run.critic))
    fold = examiner.folds[0]
    calibration = calibrate(fold.validation)
    process = config.process.model_copy(update={"episodes": run.results["test"]["episodes"]})
    found = defaultdict(list)
    for replication in track(range(replications), folder.name):
        table = process.simulate(seed=1000 * (config.seed + 1) + replication)
        fresh = read_logs(config.data, frame=table)
        columns = {name: table[name].cast(pl.Float64) for name in table.columns}
        schema = run.model.schema
        episodes = replace(
            fresh.episodes, obs=schema.encode(columns), action=schema.encode_actions(columns)
        )
        logged = Beliefs.of(run.model, episodes, config.discount)
        estimated = replace(logged, episodes=replace(logged.episodes, propensity=None))
        values = logged.apply(q)[:, 0], logged.apply(fold.logged_q)[:, 0]
        for name, beliefs in [("logged", logged), ("estimated", estimated)]:
            evidence = Evidence(beliefs, target(beliefs), behaviour(beliefs, calibration), *values)
            results = compare(evidence, resamples=500, seed=replication)
            policy, truth = results, run.results["true_value"]
            covered = policy["low"] is not None and policy["low"] <= truth <= policy["high"]
            verdicts = [results["verdict"] == verdict for verdict in ("better", "worse")]
            found[name].append([covered, *verdicts, policy["value"] - truth, policy["ess"]])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--replications", type=int, default=50)
    options = parser.parse_args()
    runs = [replicate(folder, options.replications) for folder in options.runs]
    print(
        "| Propensities | Test splits | Covered | `better` | `worse` | Bias | RMSE | Median ESS |"
    )
    print("| --- " * 8 + "|")
    for name in runs[0]:
        covered, better, worse, error, ess = np.array([row for run in runs for row in run[name]]).T
        shares = " | ".join(f"{flags.mean():.0%}" for flags in (covered, better, worse))
        errors = f"{error.mean():.3f} | {np.sqrt(np.mean(error**2)):.3f}"
        print(f"| {name} | {len(error)} | {shares} | {errors} | {np.median(ess):.0f} |")


if __name__ == "__main__":
    main()
