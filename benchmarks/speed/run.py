"""Time worldmodel beside its peers, on the same work and one thread.

    python benchmarks/speed/run.py --envs DIR [--only TASK ...]

Each peer is installed into an environment of its own under DIR, if it is not there yet.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
INSTALL = {
    "d3rlpy": [["d3rlpy==2.8.1", "scope-rl==0.2.1"]],
    "sb3": [["stable-baselines3", "sb3-contrib"]],
    "mbrl": [
        ["--no-deps", "mbrl"],
        ["numpy", "gymnasium", "hydra-core", "termcolor", "tqdm", "matplotlib"],
    ],
}
TASKS = {
    # The work, our task, the peer's environment and task, and the unit of the work.
    "run": ("The default run, against 20,000 CQL updates", "run", "d3rlpy", "cql_fit", "s"),
    "ddqn": ("DDQN updates", "ddqn", "d3rlpy", "ddqn", "a second"),
    "cql": ("CQL updates", "cql", "d3rlpy", "cql", "a second"),
    "ppo": ("Controller steps, against PPO", "steps", "sb3", "ppo", "a second"),
    "recurrent": (
        "Controller steps, against RecurrentPPO",
        "steps",
        "sb3",
        "recurrent",
        "a second",
    ),
    "model": ("Model training rows", "model", "mbrl", "model", "a second"),
    "imagine": ("Imagined steps", "imagine", "mbrl", "imagine", "a second"),
    "bootstrap": ("DR with 10,000 bootstraps", "bootstrap", "d3rlpy", "bootstrap", "s"),
    "parquet": ("Parquet to first batch, against polars", "parquet", None, "polars", "s"),
    "act": ("One action", "act", "d3rlpy", "act", "ms"),
    "help": ("`worldmodel --help`", "help", None, None, "s"),
}


def interpreter(envs: Path, name: str | None) -> Path:
    if name is None:
        return Path(sys.executable)
    python = envs / name / "bin" / "python"
    if not (done := envs / name / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", envs / name], check=True)
        for packages in [["-r", HERE.parents[1] / "constraints.txt"], *INSTALL[name]]:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        done.touch()
    return python


def seconds(python: Path, script: str, task: str) -> float:
    """For one unit of the work."""
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
    with tempfile.TemporaryDirectory() as scratch:
        command = [python, HERE / script, task]
        done = subprocess.run(
            command, cwd=scratch, env=os.environ | threads, capture_output=True, text=True
        )
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout.split()[-1])


def shown(time: float, unit: str) -> str:
    if unit == "a second":
        return f"{float(f'{1 / time:.3g}'):,.0f} {unit}"
    return f"{time * (1000 if unit == 'ms' else 1):.3g} {unit}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    given = parser.parse_args()
    print("| Work | worldmodel | Peer | Times as fast |\n| --- | --- | --- | --- |")
    for work, task, env, peer_task, unit in map(TASKS.get, given.only):
        own, beside = seconds(Path(sys.executable), "ours.py", task), " | "
        if peer_task:
            peer = seconds(interpreter(given.envs.resolve(), env), "theirs.py", peer_task)
            beside = f"{shown(peer, unit)} | {peer / own:.2g}"
        print(f"| {work} | {shown(own, unit)} | {beside} |", flush=True)


if __name__ == "__main__":
    main()
