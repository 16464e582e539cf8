"""d3rlpy's CQL and behaviour cloning on the logs of `study policies`, scored in the true process.

    python -m venv /tmp/d3rlpy && /tmp/d3rlpy/bin/pip install -c constraints.txt torch d3rlpy
    python benchmarks/peers.py --python /tmp/d3rlpy/bin/python --out runs/policies [--gymic DIR]

Then `worldmodel study policies --out runs/policies` shows them beside its own results. The peer
gets every logged episode, as standardised numbers and one-hot levels. It has no memory.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

from worldmodel.dynamics.layout import Layout
from worldmodel.pipeline import sources
from worldmodel.pipeline.studies.common import Options
from worldmodel.pipeline.studies.online import inputs_of
from worldmodel.pipeline.studies.policies import config_of, jobs
from worldmodel.pipeline.truth import memoryless_value

ALGORITHMS = {"cql": "d3rlpy CQL", "bc": "d3rlpy BC"}


def replicate(job, options, python, updates):
    config = config_of(job, options.gymic)
    logs = sources.read(config)
    episodes, schema, layout = logs.episodes, logs.schema, Layout(logs.schema.features)
    values = {}
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(
            Path(scratch) / "logs.npz",
            observations=layout.expand(episodes.obs).values,
            actions=episodes.action,
            rewards=episodes.reward.sum(1),
            terminals=episodes.ends,
            timeouts=episodes.is_last & ~episodes.ends,
        )
        script = Path(__file__).with_name("peers_d3rlpy.py").resolve()
        command = [python, script, str(job.seed), str(updates), str(schema.n_actions)]
        subprocess.run(command, cwd=scratch, check=True, stdout=subprocess.DEVNULL)
        for name, label in ALGORITHMS.items():
            network = torch.jit.load(Path(scratch) / f"{name}.pt")

            def choose(seen, network=network):
                return np.eye(schema.n_actions)[network(inputs_of(schema, seen)).numpy()]

            with torch.no_grad():
                values[label] = memoryless_value(config.process, choose)
    return [job._asdict() | {"policy": name, "value": value} for name, value in values.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="an interpreter that has d3rlpy")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--gymic", type=Path)
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--updates", type=int, default=20_000)
    parser.add_argument("--only", nargs="+", help="these set-ups alone")
    given = parser.parse_args()
    options = Options(given.out, given.seeds, None, given.gymic)
    (options.out / "peers").mkdir(parents=True, exist_ok=True)
    for job in jobs(options):
        path = options.out / "peers" / f"{job.setup}-{job.seed}.json"
        if not path.exists() and job.setup in (given.only or [job.setup]):
            path.write_text(json.dumps(replicate(job, options, given.python, given.updates)))
            print(path.read_text(), flush=True)


if __name__ == "__main__":
    main()
