"""The learned simulator as an environment, and a user's environment as a process."""

import gymnasium
import numpy as np
import polars as pl
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from stable_baselines3 import PPO
from toys import CLINIC_LOGGED, clinic_value

import worldmodel
from worldmodel import InputError
from worldmodel.pipeline.cli import main
from worldmodel.processes import ProcessConfig


def test_the_env_passes_gymnasiums_checker(clinic_run):
    check_env(clinic_run.env(), skip_render_check=True)


def test_the_vector_env_follows_gymnasiums_conventions(clinic_run):
    env = RecordEpisodeStatistics(clinic_run.vector_env(3000), buffer_length=10_000)
    first, _ = env.reset(seed=1)
    assert np.array_equal(first, env.reset(seed=1)[0])
    env.action_space.seed(0)
    finished = np.zeros(3000, dtype=bool)
    for _ in range(8):
        obs, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        assert env.observation_space.contains(obs)
        assert not reward[finished].any()
        assert "pending" not in env.unwrapped.columns()["culture"][finished]
        finished = terminated | truncated
    assert np.mean(env.length_queue) == pytest.approx(3, abs=0.02)
    assert np.mean(env.return_queue) == pytest.approx(CLINIC_LOGGED, abs=0.03)


def test_a_deployed_policy_earns_its_true_value_in_the_env(clinic_run):
    env, policy = clinic_run.vector_env(3000), clinic_run.policy
    env.reset(seed=0)
    start, state, total = env.columns(), policy.start(3000), 0
    assert (start["age"].mean(), start["level"].std()) == pytest.approx((54.5, 1), rel=0.06)
    for _ in range(3):
        _, state = policy.act(env.columns(), state)
        total += env.step(state.advised.numpy())[1].mean()
    assert total == pytest.approx(clinic_value(policy), abs=0.06)


@pytest.mark.parametrize("n", [pytest.param(1, marks=pytest.mark.slow), 64])
def test_stable_baselines_learns_in_the_env(clinic_run, n):
    """Without memory, resting throughout is worth 0.1, and the best is 0.4."""
    env = clinic_run.env() if n == 1 else clinic_run.sb3_env(n)
    agent = PPO("MlpPolicy", env, n_steps=256 // n, learning_rate=3e-3, seed=0).learn(2048)
    env = clinic_run.vector_env(2000)
    obs, total = env.reset(seed=0)[0], 0
    for _ in range(3):
        obs, reward, *_ = env.step(agent.predict(obs, deterministic=True)[0])
        total += reward.mean()
    assert total > CLINIC_LOGGED + 0.1


class Doors(gymnasium.Env):
    """Three steps. Door i pays i, and one door, drawn at random, is locked at each."""

    observation_space = gymnasium.spaces.Dict({"noise": gymnasium.spaces.Box(0, 1, (2,), float)})
    action_space = gymnasium.spaces.Discrete(3, start=1)

    def _see(self):
        self.open = (np.arange(3) != self.np_random.integers(3)).astype(np.int8)
        return {"noise": self.np_random.random(2)}, {"action_mask": self.open}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._see()

    def step(self, action):
        assert self.open[action - 1], "a locked door was chosen"
        obs, info = self._see()
        return obs, float(action), False, False, info


gymnasium.register("Doors-v0", Doors, max_episode_steps=3, disable_env_checker=True)
DOORS = {
    "discount": 1.0,
    "process": {"name": "gymnasium", "env": "Doors-v0", "episodes": 1000},
    "data": {
        "episode": "episode",
        "timing": "observe_then_act",
        "observations": ["noise_0", "noise_1"],
        "actions": {"action": "categorical"},
        "allowed": {"action": ["allowed_0", "allowed_1", "allowed_2"]},
        "reward": "reward",
        "horizon": 3,
        "terminated": "terminated",
    },
    "model": {"width": 16, "trainer": {"max_epochs": 6}},
}


@pytest.mark.usefixtures("undrawn")
@pytest.mark.usefixtures("hasty")
@pytest.mark.slow
def test_a_users_env_is_logged_and_scored_and_its_masks_hold(tmp_path):
    quick = {"trainer": {"max_epochs": 3}}
    run = worldmodel.run(DOORS | {"controller": quick, "finetune": quick}, out=tmp_path)
    results = run.results
    assert results["true_value"] == pytest.approx(8, abs=0.1)
    assert results["verdict"] == "better"
    assert results["policy"]["value"] == pytest.approx(8, abs=0.25)
    assert results["baselines"]["random"]["value"] == pytest.approx(6, abs=0.3)
    assert results["baselines"]["best_constant"]["value"] == pytest.approx(7.5, abs=0.3)

    env = run.vector_env(2000)
    mask = env.reset(seed=0)[1]["action_mask"]
    taken = env.step(np.full(2000, 2))[-1]["taken"]
    assert mask[np.arange(2000), taken].all()
    assert (taken == 2).mean() == pytest.approx(2 / 3, abs=0.05)
    shut = env.columns() | {f"allowed_{i}": np.zeros(2000) for i in range(3)}
    with pytest.raises(InputError, match="no allowed action"):
        run.policy.act(shut, run.policy.start(2000))


def lean(seen):
    right = seen["obs_2"] + seen["obs_3"] > 0
    return np.stack([~right, right], axis=1)


def test_simulate_logs_a_users_env_under_their_policy(tmp_path):
    options = ["--process.name=gymnasium", "--process.env=CartPole-v1", "--process.random=0.5"]
    options += ["--process.policy=test_env:lean", "--process.env_args.max_episode_steps=5"]
    assert main(["simulate", "sepsis", "--episodes=300", f"--out={tmp_path}/a.csv", *options]) == 0
    table = pl.read_csv(tmp_path / "a.csv")
    assert (table["episode"].n_unique(), len(table)) == (300, 1500)
    leans = table["action"] == (table["obs_2"] + table["obs_3"] > 0)
    assert table["propensity"].to_list() == [0.75 if yes else 0.25 for yes in leans]
    assert table.filter(step=0)["obs_0"].n_unique() == 300


@pytest.mark.parametrize(
    ("env", "message"), [("Nothing-v0", "cannot make"), ("Pendulum-v1", "must be Discrete")]
)
def test_an_env_that_cannot_be_logged_is_refused(env, message):
    with pytest.raises(InputError, match=message):
        ProcessConfig(name="gymnasium", env=env).simulate(0)
