"""A yardstick for studies: Double DQN that may try its policy in the true process."""

import copy
from collections.abc import Callable

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from worldmodel.dynamics.layout import Layout
from worldmodel.logs.schema import Schema
from worldmodel.networks import mlp, pick
from worldmodel.processes import ProcessConfig
from worldmodel.processes.env import Columns
from worldmodel.processes.rollouts import log_episodes
from worldmodel.training import follow, minimise

ROUNDS, UPDATES, BATCH_ROWS, DISCOUNT = 20, 150, 512, 0.99


def inputs_of(schema: Schema, seen: Columns) -> Tensor:
    """A process's columns as standardised numbers and one-hot levels."""
    columns = {f.name: pl.Series(seen[f.name]).cast(pl.Float64) for f in schema.features}
    return Layout(schema.features).expand(schema.encode(columns)).values


def train_online(process: ProcessConfig, schema: Schema, seed: int) -> Callable[[Columns], NDArray]:
    """A greedy policy without memory, from as many episodes of its own as the logs hold."""
    env, n_actions = process.make(-(-process.episodes // ROUNDS)), schema.n_actions
    network = mlp(Layout(schema.features).n_slots, 128, 1 + n_actions, layers=2)
    target, steps = copy.deepcopy(network), list[tuple[Tensor, ...]]()

    def q(of: torch.nn.Module, inputs: Tensor) -> Tensor:
        value, advantage = of(inputs).split([1, n_actions], dim=-1)
        return value + advantage - advantage.mean(-1, keepdim=True)

    @torch.no_grad()
    def choose(seen: Columns, random: float = 0.0) -> NDArray:
        best = np.eye(n_actions)[q(network, inputs_of(schema, seen)).argmax(-1).numpy()]
        return (1 - random) * best + random / n_actions

    def explore(seen: Columns, _: NDArray) -> tuple[NDArray, Columns]:
        return choose(seen, random=max(0.1, 1 - 2 * len(steps) / ROUNDS)), {}

    def loss(rows: Tensor) -> Tensor:
        follow(target, network, 0.05)
        with torch.no_grad():
            after = inputs[(rows + 1) % len(inputs)]
            later = pick(q(target, after), q(network, after).argmax(-1))
        wanted = reward[rows] / unit + DISCOUNT * goes_on[rows] * later
        return (pick(q(network, inputs[rows]), action[rows]) - wanted).square().mean()

    for done in range(ROUNDS):
        table = log_episodes(env, explore, seed=2**30 + ROUNDS * seed + done)
        seen = {name: table[name].to_numpy() for name in table.columns}
        joint = np.ravel_multi_index([seen[name] for name in env.actions], schema.action_shape)
        own = joint, seen["reward"].astype(np.float32), np.roll(seen["step"], -1) > 0
        steps.append((inputs_of(schema, seen), *map(torch.tensor, own)))
        inputs, action, reward, goes_on = map(torch.cat, zip(*steps, strict=True))
        unit = reward.abs().max().clamp(min=1e-6)
        batches = torch.randint(len(inputs), (UPDATES, BATCH_ROWS)).unbind()
        minimise(loss, batches, network, learning_rate=1e-3, weight_decay=0.01)
    return choose
