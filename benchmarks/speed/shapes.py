"""Time each feature, with default settings and one thread, on made-up logs of many shapes.

    python benchmarks/speed/shapes.py [--only SHAPE ...]

The largest needs 16 GB of disk under TMPDIR.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from tables import Shape
from work import ONE_THREAD, timed

SHAPES = {
    "100-episodes": Shape(100),
    "300-columns": Shape(1000, columns=300),
    "500-actions": Shape(1000, columns=10, actions=500),
    "5000-steps": Shape(20, steps=5000, columns=10),
    "one-step": Shape(20_000, steps=1, columns=10),
    "one-long": Shape(5000, steps=4, columns=10, longest=20_000),
    "20k-rows": Shape(1000),
    "200k-rows": Shape(10_000),
    "2m-rows": Shape(100_000),
    "20m-rows": Shape(1_000_000),
}
HEADINGS = "`check`", "`run`", "Its peak memory", "Of it, the guardian", "Of it, the report"
HEADINGS += "`recommend`", "`act`", "Steps of `env()`", "Of `vector_env(1000)`"
MOST_ADVISED = 2_000_000


def clocked(owner, name):
    """The list to which each call of this function adds its seconds."""
    function, seconds = getattr(owner, name), []

    def wrapped(*args, **kwargs):
        results = []
        seconds.append(timed(lambda: results.append(function(*args, **kwargs))))
        return results[0]

    setattr(owner, name, wrapped)
    return seconds


def through_python():
    """In a process of its own, in the folder of the logs."""
    import worldmodel
    from worldmodel.pipeline import examination, stages

    guardian, report = clocked(stages, "fit_guard"), clocked(examination, "render_report")
    whole = timed(lambda: worldmodel.run("config.yaml", out="run"))
    peak, run = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, worldmodel.load("run")
    figures = {"run": [f"{whole:.0f} s", f"{peak / 1e9:.1f} GB"], "uses": []}
    figures["run"] += [f"{sum(part):.1f} s" for part in (guardian, report)]
    policy, row = run.policy, {feature.name: [0.5] for feature in run.policy.schema.features}
    _, state = policy.act(row, policy.start(1))
    figures["uses"].append(f"{1000 * timed(lambda: policy.act(row, state), 300):.2f} ms")
    for env, n in ((run.env(), 1), (run.vector_env(1000), 1000)):
        env.reset(seed=0)
        seconds = timed(lambda env=env: env.step(env.action_space.sample()), 50)
        figures["uses"].append(f"{float(f'{n / seconds:.2g}'):,.0f}/s")
    print(json.dumps(figures))


def measure(shape: Shape, folder: Path) -> list[str]:
    def python(*words):
        options = {"cwd": folder, "env": os.environ | ONE_THREAD, "stdout": subprocess.PIPE}
        return subprocess.run([sys.executable, *words], check=True, **options).stdout

    def command(*words):
        return f"{timed(lambda: python('-m', 'worldmodel', *words)):.1f} s"

    (folder / "config.yaml").write_text(json.dumps(shape.config(shape.write(folder / "logs"))))
    check, advice = command("check", "config.yaml"), ""
    figures = json.loads(python(Path(__file__).resolve(), "--inside"))
    if shape.rows <= MOST_ADVISED:
        advice = command("recommend", "run", "logs", "--out", "advice.parquet")
    return [check, *figures["run"], advice, *figures["uses"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    names = parser.parse_args().only
    print(f"| Shape | Rows | {' | '.join(HEADINGS)} |\n{'| --- ' * (2 + len(HEADINGS))}|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            cells = measure(SHAPES[name], Path(folder))
        print(f"| `{name}` | {SHAPES[name].rows:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    through_python() if sys.argv[1:] == ["--inside"] else main()
