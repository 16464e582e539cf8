import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from worldmodel import InputError, processes
from worldmodel.processes import Annotator, ProcessConfig, icu_sepsis, sepsis
from worldmodel.processes.rollouts import returns
from worldmodel.processes.tabular import with_random_draws


def exactly(value, places=4):
    return pytest.approx(value, abs=0.51 * 10**-places)


def test_sepsis_states():
    process = sepsis.process()
    assert (~process.terminal).sum() == 606
    assert process.start @ sepsis.STATE["diabetes"] == exactly(0.189729, 6)
    assert "diabetes" not in process.observations


@pytest.mark.parametrize(
    ("random", "undiscounted", "discounted"),
    [(1.0, -0.7164, -0.6767), (0.0, 0.5614, 0.5244), (0.1, 0.3954, 0.3696), (None, 0.5808, 0.5357)],
)
def test_sepsis_values(random, undiscounted, discounted):
    policy = None if random is None else with_random_draws(sepsis.stationary_optimum(), random)
    assert sepsis.process().value(policy) == exactly(undiscounted)
    assert sepsis.process().value(policy, 0.99) == exactly(discounted)


@pytest.mark.parametrize(("random", "value"), [(0.0, 0.5079), (0.1, 0.3596), (0.3, 0.0789)])
def test_sepsis_clinician(random, value):
    policy = ProcessConfig(name="sepsis", random=random).logging_policy()
    assert sepsis.process().value(policy) == exactly(value)


def test_icu_sepsis_values():
    process = icu_sepsis.process()
    assert process.value(np.full((716, 25), 1 / 25)) == exactly(0.7801)
    assert process.value(icu_sepsis.clinician()) == exactly(0.7818)
    assert process.value(None) == exactly(0.8751)
    assert len(process.observations) == 47


@pytest.mark.parametrize(
    ("name", "random"), [("sepsis", 0.2), ("sepsis", 1.0), ("icu-sepsis", 0.0)]
)
def test_sampled_episodes_match_the_exact_value(name, random):
    config = ProcessConfig(name=name, random=random, episodes=30_000)
    earned = config.simulate(seed=1).group_by("episode").agg(pl.col("reward").sum())["reward"]
    exact = config.process.value(config.logging_policy())
    assert earned.mean() == pytest.approx(exact, abs=3.5 * earned.std() / len(earned) ** 0.5)


def test_logs_repeat_and_tell_cuts_from_endings():
    config = ProcessConfig(name="sepsis", random=0.2, episodes=500)
    table = config.simulate(seed=3)
    assert table.equals(config.simulate(seed=3))
    last = table.group_by("episode").last()
    assert (last["terminated"] == (last["reward"] != 0)).all()
    assert last.filter(~pl.col("terminated"))["step"].unique().to_list() == [19]
    assert sorted(table["propensity"].unique()) == pytest.approx([0.025, 0.825])


def test_simulated_annotations_are_action_values_with_the_stated_error():
    config = ProcessConfig(name="sepsis", random=1.0, episodes=4000)
    table, states = config.simulate_with_states(0)
    exact = config.annotate(table, states, 1.0, 0)
    assert len(exact) == 7 * len(table)
    assert exact.filter(step=0)["value"].mean() == pytest.approx(-0.7164, abs=0.015)
    config.annotator = Annotator(noise=1, bias=2)
    error = config.annotate(table, states, 1.0, 0)["value"] - exact["value"]
    assert (error.mean(), error.std()) == pytest.approx((2, 1), abs=0.02)


def test_env_restarts_a_finished_episode_on_the_next_step():
    env = processes.make("sepsis", 200)
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    finished, restarts = np.zeros(200, dtype=bool), 0
    for _ in range(30):
        obs, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        assert env.observation_space.contains(obs)
        assert not (reward[finished].any())
        assert not (obs["on_antibiotics"][finished].any())
        assert not (terminated | truncated)[finished].any()
        finished, restarts = terminated | truncated, restarts + finished.sum()
    assert restarts > 200
    with pytest.raises(ValueError, match="from 0 to 7"):
        env.step(np.full(200, 8))


def test_gymic_replays_the_original(shared):
    episodes = json.loads((shared / "data/gymic/replay.json").read_text())
    env = processes.make("gymic", 1, shared / "data/gymic")
    for episode in episodes:
        env.reset()
        env.features[0] = env.starts[episode["start_row"]]
        steps = [env.step([action]) for action in episode["actions"]]
        for name in ("sofa", "lactate"):
            assert [obs[name][0] for obs, *_ in steps] == pytest.approx(episode[name], abs=1e-3)
        assert [step[1][0] for step in steps] == pytest.approx(episode["rewards"], abs=1e-3)
        assert [step[2][0] for step in steps] == [False] * (len(steps) - 1) + [True]


def test_gymic_logs_have_the_known_value_and_grid(shared):
    config = ProcessConfig(name="gymic", path=str(shared / "data/gymic"), episodes=3000)
    table = config.simulate(0)
    assert table["reward"].sum() / 3000 == pytest.approx(11.9, abs=0.45)
    assert table.filter(pl.col("sofa").is_between(0.01, 0.19))["sofa_bin"].unique().item() == 9
    assert table.group_by("episode").agg(pl.col("age").n_unique())["age"].max() == 1


def test_gymic_needs_a_checkout(tmp_path):
    with pytest.raises(InputError, match="akiani/gym-sepsis"):
        processes.make("gymic", 1, tmp_path)


def test_distractors_are_predictable_and_leave_the_process_alone():
    config = ProcessConfig(name="sepsis", episodes=3000, random=1.0, distractors=3)
    table = config.simulate(seed=0).with_columns(before=pl.col("distractor_0").shift())
    later = table.filter(pl.col("step") > 0)
    assert later.select(pl.corr("before", "distractor_1")).item() == pytest.approx(0.95, abs=0.01)
    assert later["distractor_2"].std() == pytest.approx(1, abs=0.05)
    assert table["reward"].sum() / 3000 == pytest.approx(-0.7164, abs=0.04)


def test_a_replay_annotates_another_first_action_with_its_return():
    config = ProcessConfig(name="sepsis", episodes=8000, random=0.3)
    table, states = config.simulate_with_states(seed=1)
    notes, first = config.replay(table, seed=1), (table["step"] == 0).to_numpy()
    other, logged = (
        part.select(*config.process.actions).to_numpy() @ [4, 2, 1]
        for part in (notes, table.filter(first))
    )
    assert (other != logged).all()
    exact = config.process.action_values(config.logging_policy())[0, states[first], other]
    assert np.polyfit(exact, notes["value"], 1) == pytest.approx([1, 0], abs=0.06)


@pytest.mark.parametrize("horizon", [20, 4])
def test_a_true_value_by_regret_is_the_exact_one(horizon):
    config, action = ProcessConfig(name="sepsis"), 6
    advice = dict(zip(config.process.actions, np.unravel_index(action, (2, 2, 2)), strict=True))
    state = SimpleNamespace(keep=lambda _: state)
    policy = SimpleNamespace(
        schema=SimpleNamespace(horizon=horizon),
        start=lambda n, seed: state,
        act=lambda seen, _: (
            {n: np.full(len(seen["oxygen"]), a) for n, a in advice.items()},
            state,
        ),
    )
    exact = replace(config.process, max_steps=horizon).value(np.eye(8)[[action] * 1440], 0.9)
    earned = returns(config.make(40_000), policy, 0.9, seed=0)
    assert earned.mean() == pytest.approx(exact, abs=3.5 * earned.std() / 200)
