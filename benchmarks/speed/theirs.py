"""One task, in a peer's own environment. It prints the seconds for one unit of the work."""

import sys
from pathlib import Path

import numpy as np
from work import ACTIONS, BATCH, COLUMNS, LENGTH, WIDTH, columns, logs, timed


def _d3rlpy(name, updates):
    import d3rlpy

    obs, action, reward = logs(2000)
    dataset = d3rlpy.dataset.MDPDataset(
        obs, action, reward, np.arange(len(obs)) % LENGTH == LENGTH - 1
    )
    encoder = d3rlpy.models.VectorEncoderFactory([WIDTH, WIDTH])
    config = getattr(d3rlpy.algos, name)(
        batch_size=BATCH, encoder_factory=encoder, target_update_interval=250
    )
    learner, quiet = config.create(), d3rlpy.logging.NoopAdapterFactory()
    options = {"show_progress": False, "logger_adapter": quiet}
    return learner, timed(lambda: learner.fit(dataset, updates, updates, **options))


def cql_fit():
    return _d3rlpy("DiscreteCQLConfig", 20_000)[1]


def cql():
    return _d3rlpy("DiscreteCQLConfig", 1500)[1] / 1500


def ddqn():
    return _d3rlpy("DoubleDQNConfig", 1500)[1] / 1500


def bare():
    """The least that a DDQN update can cost in torch: no trainer, logging or validation."""
    import torch
    from torch.nn import Linear, ReLU, Sequential

    from worldmodel.products import products

    obs, action, reward = map(torch.tensor, logs(2000))
    online, target = (
        Sequential(
            Linear(COLUMNS, WIDTH), ReLU(), Linear(WIDTH, WIDTH), ReLU(), Linear(WIDTH, ACTIONS)
        )
        for _ in range(2)
    )
    optimizer = torch.optim.AdamW(online.parameters(), fused=True)

    def update():
        rows = torch.randint(len(obs) - 1, (BATCH,))
        with torch.no_grad():
            after = obs[rows + 1]
            later = target(after).gather(1, online(after).argmax(1, keepdim=True))
        q = online(obs[rows]).gather(1, action[rows, None])
        optimizer.zero_grad()
        (q - reward[rows, None] - 0.99 * later).square().mean().backward()
        optimizer.step()

    with products(repeated=True):
        return timed(update, 1500)


def act():
    learner, row = _d3rlpy("DiscreteCQLConfig", 10)[0], logs(1)[0][:1]
    return timed(lambda: learner.predict(row), 500)


def _free_env():
    """An environment that costs next to nothing, so that only the learner is timed."""
    import gymnasium

    class Free(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-9, 9, (COLUMNS,))
        action_space, row, steps = gymnasium.spaces.Discrete(ACTIONS), logs(1)[0][0], 0

        def reset(self, seed=None, options=None):
            return self.row, {}

        def step(self, action):
            self.steps += 1
            return self.row, 1.0, self.steps % LENGTH == 0, False, {}

    return Free()


def _sb3(kind, policy, envs, steps, **options):
    from stable_baselines3.common.vec_env import DummyVecEnv

    agent = kind(policy, DummyVecEnv([_free_env] * envs), device="cpu", **options)
    return timed(lambda: agent.learn(steps)) / agent.num_timesteps


def ppo():
    """The faster of two settings, both with PPO's usual networks and ten passes."""
    from stable_baselines3 import PPO

    settings = [(16, 128, 512), (64, 64, 2048)]
    return min(_sb3(PPO, "MlpPolicy", n, 32_768, n_steps=t, batch_size=b) for n, t, b in settings)


def recurrent():
    from sb3_contrib import RecurrentPPO

    return _sb3(RecurrentPPO, "MlpLstmPolicy", 16, 2048, n_steps=128, batch_size=512)


def _mbrl():
    """5 members of 4 x 200: 772,000 weights."""
    from mbrl import models

    network = models.GaussianMLP(
        COLUMNS + ACTIONS, COLUMNS + 1, "cpu", 4, 5, 200, propagation_method="random_model"
    )
    return models, models.OneDTransitionRewardModel(network)


def model():
    from mbrl.types import TransitionBatch
    from mbrl.util.replay_buffer import BootstrapIterator

    (models, wrapped), (obs, action, reward) = _mbrl(), logs(2000)
    never, one_hot = np.zeros(len(obs), bool), np.eye(ACTIONS, dtype=np.float32)[action]
    batches = BootstrapIterator(
        TransitionBatch(obs, one_hot, np.roll(obs, -1, 0), reward, never, never), 1024, 5
    )
    trainer = models.ModelTrainer(wrapped)
    return timed(lambda: trainer.train(batches, num_epochs=2, evaluate=False)) / (2 * len(obs))


def imagine():
    import torch

    (models, wrapped), (obs, action, _) = _mbrl(), logs(50)
    env = models.ModelEnv(
        _free_env(), wrapped, lambda _, seen: seen[:, :1] > 1e9, generator=torch.Generator()
    )
    state, one_hot = env.reset(obs, return_as_np=False), torch.eye(ACTIONS)[action]
    return timed(lambda: env.step(one_hot, state, sample=True), 50) / len(obs)


def bootstrap():
    from scope_rl.ope.discrete import DoublyRobust

    _, action, reward = logs(20_000)
    chances, q = np.full((len(action), ACTIONS), 1 / ACTIONS), np.ones((len(action), ACTIONS))
    arguments = LENGTH, action, reward.astype(float), chances[:, 0], chances, q
    return timed(lambda: DoublyRobust().estimate_interval(*arguments, random_state=0))


def polars():
    import polars as pl

    pl.DataFrame(columns(100_000)).write_parquet(path := Path("logs.parquet"))
    return timed(lambda: pl.read_parquet(path))


if __name__ == "__main__":
    print(globals()[sys.argv[1]]())
