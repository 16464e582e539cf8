"""True values of the learned policies over seeds, beside the logged, random and constant ones.

    python benchmarks/policy_values.py --out runs/values [--seeds 3] [--only NAME ...]

Finished runs in the folder are reused. The table is printed as Markdown.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import worldmodel
from worldmodel import processes, saved
from worldmodel.pipeline.config import load_config
from worldmodel.pipeline.truth import true_value
from worldmodel.policy import Policy

GRADIENT = {"controller.class_path": "PolicyGradient"}
SETUPS = {
    "default": ("sepsis", {}),
    "uniform-ddqn": ("sepsis", {"process.random": 1.0}),
    "uniform-gradient": ("sepsis", {"process.random": 1.0} | GRADIENT),
    "icu": ("icu-sepsis", {}),
}


def baselines(preset: str, overrides: dict) -> list[float]:
    """Exact values of the logged, the random and the best constant policy."""
    config = load_config(preset, overrides).process
    process, logged = processes.PROCESSES[config.name].process(), config.logging_policy()
    constant = max(process.value(np.broadcast_to(a, logged.shape)) for a in np.eye(logged.shape[1]))
    return [
        process.value(logged),
        process.value(np.full_like(logged, 1 / logged.shape[1])),
        constant,
    ]


def measure(preset: str, overrides: dict, seed: int, out: Path) -> dict:
    if not (out / "results.json").exists():
        command = [
            sys.executable,
            "-m",
            "worldmodel",
            "run",
            preset,
            f"--out={out}",
            f"--seed={seed}",
        ]
        subprocess.run(
            [*command, *(f"--{k}={v}" for k, v in overrides.items())], check=True, stdout=sys.stderr
        )
    if not (score := out / "before_finetune.json").exists():
        model = saved.load_model(out / "model")
        policy = Policy(model, saved.load_rule(out / "controller", model))
        scored = true_value(load_config(out / "config.yaml", {}), policy)
        score.write_text(json.dumps(scored["true_value"]))
    return worldmodel.load(out).results | {"before": json.loads(score.read_text())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=SETUPS, default=list(SETUPS))
    options = parser.parse_args()

    print(
        "| Set-up | Logged | Random | Best constant | Planned | Fine-tuned | `better` | Covered |"
    )
    print("| --- " * 8 + "|")
    for name in options.only:
        runs = [
            measure(*SETUPS[name], s, options.out / f"{name}-{s}") for s in range(options.seeds)
        ]
        cells = [f"{value:.3f}" for value in baselines(*SETUPS[name])]
        for key in ("before", "true_value"):
            values = [run[key] for run in runs]
            cells.append(f"{np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}")
        better = sum(run["verdict"] == "better" for run in runs)
        covered = sum(
            run["policy"]["low"] <= run["true_value"] <= run["policy"]["high"] for run in runs
        )
        print(
            f"| {name} | {' | '.join(cells)} | {better} of {len(runs)} | {covered} of {len(runs)} |"
        )


if __name__ == "__main__":
    main()
