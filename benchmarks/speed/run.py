"""Time worldmodel beside its peers, on the same work and one thread.

    python benchmarks/speed/run.py --envs DIR [--only TASK ...] [--repeats N]

Each peer is installed into an environment of its own under DIR, if it is not there yet.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from statistics import median

from work import ONE_THREAD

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
    "run": ("The default run; 20,000 CQL updates", "run", "d3rlpy", "cql_fit", "s"),
    "ddqn": ("DDQN updates", "ddqn", "d3rlpy", "ddqn", "/s"),
    "bare": ("DDQN updates; a bare torch loop", "ddqn", None, "bare", "/s"),
    "cql": ("CQL updates", "cql", "d3rlpy", "cql", "/s"),
    "ppo": ("Controller steps; PPO", "steps", "sb3", "ppo", "/s"),
    "small-ppo": ("In a small model; PPO", "small_steps", "sb3", "ppo", "/s"),
    "recurrent": ("Controller steps; RecurrentPPO", "steps", "sb3", "recurrent", "/s"),
    "small-recurrent": ("In a small model; RecurrentPPO", "small_steps", "sb3", "recurrent", "/s"),
    "model": ("Model training rows", "model", "mbrl", "model", "/s"),
    "mixed": ("In mixed precision", "mixed_model", "mbrl", "model", "/s"),
    "imagine": ("Imagined steps", "imagine", "mbrl", "imagine", "/s"),
    "member": ("At the size of one member", "one_member", "mbrl", "imagine", "/s"),
    "bootstrap": ("DR with 10,000 bootstraps", "bootstrap", "d3rlpy", "bootstrap", "s"),
    "parquet": ("Parquet to first batch; only reading it", "parquet", None, "polars", "s"),
    "act": ("One action", "act", "d3rlpy", "act", "ms"),
    "onnx": ("Exported to ONNX", "onnx", "d3rlpy", "act", "ms"),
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


@cache
def seconds(python: Path, script: str, task: str, repeat: int) -> float:
    """For one unit of the work. Rows that share a task share its timings."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [python, HERE / script, task]
        done = subprocess.run(
            command, cwd=scratch, env=os.environ | ONE_THREAD, capture_output=True, text=True
        )
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout.split()[-1])


def shown(time: float, unit: str) -> str:
    if unit == "/s":
        return f"{float(f'{1 / time:.3g}'):,.0f}{unit}"
    return f"{time * (1000 if unit == 'ms' else 1):.3g} {unit}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--repeats", type=int, default=3, help="of each side, in turn")
    given = parser.parse_args()
    print("| Work | worldmodel | Peer | Times as fast | Its range |\n" + "| --- " * 5 + "|")
    for work, task, env, peer_task, unit in map(TASKS.get, given.only):
        sides = [(Path(sys.executable), "ours.py", task)]
        if peer_task:
            sides.append((interpreter(given.envs.resolve(), env), "theirs.py", peer_task))
        timings = [[seconds(*side, repeat) for side in sides] for repeat in range(given.repeats)]
        cells = [shown(median(times), unit) for times in zip(*timings, strict=True)]
        if peer_task:
            ratios = [peer / own for own, peer in timings]
            cells += [f"{median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"]
        print(f"| {work} | {' | '.join(cells + [''] * (4 - len(cells)))} |", flush=True)


if __name__ == "__main__":
    main()
