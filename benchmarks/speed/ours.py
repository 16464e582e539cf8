"""One task in worldmodel. It prints the seconds for one unit of the work."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch
from work import BATCH, COLUMNS, LENGTH, WIDTH, columns, logs, timed

from evaluation import intervals
from evaluation.estimators import Trajectories, dr
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.finishing import finish
from worldmodel.export import to_onnx
from worldmodel.logs.batches import Shuffled
from worldmodel.pipeline import sources
from worldmodel.pipeline.config import load_config
from worldmodel.pipeline.fitting import Fitting
from worldmodel.pipeline.parts import fit_guard
from worldmodel.policy import Policy
from worldmodel.products import products
from worldmodel.simulator import Simulator
from worldmodel.tuples import take

NAMES = [f"x{i}" for i in range(COLUMNS)]
DATA = {"episode": "id", "timing": "observe_then_act", "observations": NAMES, "reward": "r"}
DATA |= {"actions": {"a": "categorical"}, "horizon": LENGTH}
LARGE = {"width": 198, "memory": 96}
"""About as many trained weights as the peer's model."""
MEMBER = {"width": 80, "memory": 48, "prototypes": 256}
"""About as many as the one member of five that the peer runs for each imagined step."""
SMALL = {"width": 64, "memory": 32, "prototypes": 64}


def _fitting(stage, updates, **section):
    trainer = {"max_steps": updates, "enable_progress_bar": False}
    return Fitting(stage, section | {"trainer": trainer | section.get("trainer", {})}, "", Path())


def _model(updates=1, episodes=5000, **sizes):
    config = load_config({"data": DATA}, {})
    read, fitting = (
        sources.read(config, pl.DataFrame(columns(episodes))),
        _fitting("model", updates, **sizes),
    )
    fitting.module.prepare(read.schema, read.split("train"), read.split("validation"))
    return config, read, fitting


def _controller(updates, guarded, sizes, **section):
    config, read, modelling = _model(**sizes)
    model = modelling.module.model
    train, validation = (Beliefs.of(model, read.split(n), 0.99) for n in ("train", "validation"))
    finish(model, train)
    if guarded:
        model.guard = fit_guard(config, read)
    fitting = _fitting("controller", updates, **section)
    fitting.module.prepare(model, train, validation)
    return model, fitting


def _updates(**section):
    """The belief has 47 numbers, as the peer's observation has. Validation is included."""
    _, fitting = _controller(
        1500, False, {"width": COLUMNS - 3}, width=WIDTH, batch_size=BATCH, **section
    )
    return timed(fitting.fit) / 1500


def ddqn():
    """The peer imagines nothing. Here 512 new steps are imagined for each 100 updates."""
    return _updates(imagine_every=100)


def cql():
    return _updates(class_path="CQL")


def _steps(guarded, sizes, **section):
    """Each step is replayed twice, by networks as wide as the peer's."""
    batches = {"population": 2048, "batch_size": 4096, "imagine_every": 1}
    _, fitting = _controller(150, guarded, sizes, width=64, **batches, **section)
    return timed(fitting.fit) / (150 * fitting.module.population)


def steps():
    """In the default world model, with its guard and its ensemble."""
    return _steps(True, {})


def small_steps():
    """In a world model as narrow as the peer's networks, with neither."""
    return _steps(False, SMALL | {"members": 0}, pessimism=0)


def model(**trainer):
    _, _, fitting = _model(250, trainer=trainer, **LARGE)
    return timed(fitting.fit) / (250 * fitting.module.batches.rows)


def mixed_model():
    return model(precision="bf16-mixed")


def one_member():
    return imagine(MEMBER)


@torch.no_grad()
def imagine(sizes=LARGE):
    _, read, fitting = _model(**sizes)
    model, some = fitting.module.model, read.episodes.select(torch.arange(50))
    state = take(model.encoder(some), torch.arange(some.n_rows))
    return timed(lambda: Simulator(model).imagine(state, some.action), 50) / some.n_rows


def bootstrap():
    reward = torch.tensor(logs(20_000)[2]).double().view(-1, LENGTH)

    def interval():
        x = Trajectories(0 * reward, reward, 0 * reward + 1, 0 * reward + 1, 1.0)
        return intervals.bootstrap({"dr": partial(dr, x)}, torch.arange(len(reward)), 10_000)

    return timed(interval)


def parquet():
    pl.DataFrame(columns(100_000)).write_parquet("logs.parquet")
    config = load_config({"data": DATA | {"path": "logs.parquet"}}, {})
    return timed(lambda: next(Shuffled(sources.read(config).split("train"), 1024)))


def _policy():
    """With the default model, its memory and its guard."""
    model, fitting = _controller(1, True, {})
    return Policy(model.requires_grad_(False), fitting.module.rule.requires_grad_(False))


def act():
    policy, row = _policy(), {name: [0.5] for name in NAMES}
    _, state = policy.act(row, policy.start(1))
    return timed(lambda: policy.act(row, state), 500)


def onnx():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(to_onnx(_policy()), options)
    inputs = {own.name: np.zeros([1, *own.shape[1:]]) for own in session.get_inputs()}
    return timed(lambda: session.run(None, inputs), 500)


def _command(*words):
    return partial(subprocess.run, [sys.executable, "-m", "worldmodel", *words], check=True)


def run():
    return timed(_command("run", "--out", "run"))


def help():
    return timed(_command("--help"), 5)


if __name__ == "__main__":
    with products(repeated=sys.argv[1] not in ("act", "onnx")):  # As in a stage.
        print(globals()[sys.argv[1]]())
