"""What a table means: timing, endings, gaps, bins and splits."""

import math

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import messy_logs, read

from worldmodel import InputError
from worldmodel.logs.actions import ActionColumn
from worldmodel.logs.episodes import UNKNOWN
from worldmodel.logs.features import Feature
from worldmodel.logs.splits import cross_fitting_folds, split_by_group
from worldmodel.logs.summary import summarise

NAN = math.nan
THREE = {"id": [1, 1, 1], "t": [1, 2, 3], "x": [10, 20, 40], "a": [0, 1, 2], "r": [0.5, 1.5, 2.5]}


def raw(logs, obs):
    feature = logs.schema.features[0]
    return pytest.approx((obs[:, 0] * feature.std + feature.mean).tolist(), nan_ok=True, rel=1e-5)


def rewards(logs):
    return pytest.approx(logs.episodes.reward.numpy(), nan_ok=True)


def test_observe_then_act():
    logs = read(THREE)
    episodes = logs.episodes
    assert raw(logs, episodes.obs) == [10, 20, 40]
    assert raw(logs, episodes.next_obs) == [20, 40, NAN]
    assert episodes.action.tolist() == [0, 1, 2]
    assert episodes.previous_action.tolist() == [UNKNOWN, 0, 1]
    assert rewards(logs) == np.array([[0.5], [1.5], [2.5]])
    assert episodes.ends.tolist() == [False, False, True]


def test_same_window():
    with_single = {key: [*values, 7] for key, values in THREE.items()} | {"p": [0.1, 0.2, 0.3, 1]}
    logs = read(with_single, timing="same_window", propensity="p")
    episodes = logs.episodes
    assert raw(logs, episodes.obs) == [10, 20]
    assert raw(logs, episodes.next_obs) == [20, 40]
    assert episodes.action.tolist() == [1, 2]
    assert episodes.previous_action.tolist() == [0, 1]
    assert episodes.propensity.tolist() == [0.2, 0.3]
    assert rewards(logs) == np.array([[1.5], [2.5]])
    assert "One-row episodes left out: 1" in " ".join(summarise(logs).split())


@pytest.mark.parametrize(
    ("timing", "reward", "expected"),
    [
        ("observe_then_act", "(next_x - x) / 10 - a", [[1, 0], [2, -1], [NAN, -2]]),
        ("same_window", "(next_x - x) / 10 - a", [[1, -1], [2, -2]]),
        ("same_window", "x", [[20], [40]]),
        ("same_window", "2 * r", [[3], [5]]),
        ("same_window", "next_r / r", [[3], [2.5 / 1.5]]),
    ],
)
def test_expressions_follow_the_timing(timing, reward, expected):
    assert rewards(read(THREE, timing=timing, reward=reward)) == np.array(expected)


@pytest.mark.parametrize("died", [[1, 1, 1], [None, None, 1], [1, None, None], [0, 0, 1]])
def test_the_outcome_is_paid_once_and_ends_the_episode(died):
    table = THREE | {"died": died, "done": [False] * 3}
    logs = read(table, reward="next_x > 0", outcome="15 - 30 * died", terminated="done")
    assert rewards(logs) == np.array([[1, 0], [1, 0], [NAN, -15]])
    assert logs.episodes.terminated.all()


def test_an_episode_without_its_outcome_is_cut_or_masked():
    table = {key: values * 2 for key, values in THREE.items()} | {"id": [1, 1, 1, 2, 2, 2]}
    table |= {"won": [1] * 3 + [None] * 3, "done": [False] * 6}
    cut = read(table, outcome="won", terminated="done").episodes
    assert (cut.terminated.tolist(), cut.reward[-1, 1]) == ([True, False], 0)
    assert read(table, outcome="won").episodes.reward[-1, 1].isnan()


def test_missing_rewards_and_actions_are_counted_not_zeroed():
    logs = read(THREE | {"r": [1, None, 1], "a": [0, 1, None]})
    assert logs.episodes.reward[1].isnan()
    assert logs.episodes.action.tolist() == [0, 1, UNKNOWN]
    assert "missing actions: 1 missing rewards: 1" in " ".join(summarise(logs).split())


def test_lengths_that_pile_up_need_an_explanation():
    table = {key: values * 12 for key, values in THREE.items()} | {"id": np.repeat(range(12), 3)}
    with pytest.raises(
        InputError, match=r"12 of 12 episodes stop at exactly 3.*terminated.*horizon"
    ):
        read(table)
    assert len(read(table, horizon=3).episodes) == 12


def test_a_horizon_cuts_episodes_but_keeps_the_next_observation():
    logs = read(THREE, horizon=2)
    counted = logs.episodes.within(2)
    assert raw(logs, counted.next_obs) == [20, 40]
    assert not counted.terminated.any()


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ({}, {"observations": ["xx"]}, "no column 'xx'. Did you mean 'x'"),
        ({}, {"reward": "r + next_z"}, "no column 'z'"),
        ({"x": ["1", "high", "3"]}, {}, "column 'x', row 2: 'high' is not a number"),
        ({"x": [1.0, math.inf, 3.0]}, {}, "column 'x', row 2: 'inf' is not a number"),
        ({"r": ["1", "2", "n.d."]}, {}, "column 'r', row 3"),
        ({"t": [1, 2, 2]}, {}, "column 't', row 3: '2' repeats the time step of row 2"),
        ({"t": [1, None, 3]}, {}, "column 't', row 2"),
        ({"id": [1, None, 1]}, {}, "column 'id', row 2"),
        ({"g": [1, 1, 2]}, {"group": "g"}, "row 3: '2' is a second group"),
        ({"c": [5, 5, 6]}, {"context": ["c"]}, "row 3.*exogenous"),
        ({"p": [0.5, 0, 1]}, {"propensity": "p"}, "column 'p', row 2"),
        ({"d": [0, 1, 0]}, {"terminated": "d"}, "row 2.*later rows"),
        ({"d": [0, 0, None]}, {"terminated": "d"}, "row 3.*last row"),
        ({"d": [0, 0, 2]}, {"terminated": "d"}, "row 3.*true or false"),
        ({"a": [0, -1, 2]}, {"actions": {"a": {"bins": 3}}}, "row 2.*negative dose"),
        ({"a": ["1", "None", "2"]}, {"actions": {"a": {"bins": 3}}}, "row 2.*no dose or no record"),
        ({}, {"reward": "1 / (x - 20)"}, "row 2: data.reward gives inf"),
        ({}, {"reward": "ln(x - 15)"}, "row 1: data.reward gives nan"),
        ({}, {"outcome": "r", "horizon": 2}, "would drop the known outcome"),
        ({}, {"outcome": "next_x"}, "missing on every episode's last row"),
        ({"id": [1, 2, 3]}, {"timing": "same_window"}, "every episode has one row"),
    ],
)
def test_bad_tables_get_a_message_with_the_place(changes, keys, message):
    with pytest.raises(InputError, match=message):
        read(THREE | changes, **keys)


@pytest.mark.parametrize("keys", [{}, {"categorical": ["a"]}])
def test_numbered_actions_are_in_numeric_order(keys):
    assert read(THREE | {"a": ["10", "9", "100"]}, **keys).episodes.action.tolist() == [1, 0, 2]


def test_too_many_actions_are_refused():
    n = 1100
    with pytest.raises(InputError, match="1,100 of 'a' make more than 1,024 actions"):
        read({"id": range(n), "t": [0] * n, "x": [0] * n, "a": range(n), "r": [0] * n})


def test_bins_are_zero_then_quantiles_and_act_as_their_medians():
    doses = pl.Series("dose", [0.0] * 20 + list(range(1, 10)))
    column = ActionColumn.by_quantile(doses, 3)
    assert (column.edges, column.values) == ([0, 5], [0, 3, 7.5])
    assert column.encode(pl.Series([0.0, 1e-9, 5, 5.1, 1e6])).tolist() == [0, 1, 1, 2, 2]


@given(st.lists(st.sampled_from([0.0, 0.5, 1.0, 2.0, 7.0]), min_size=1), st.integers(2, 8))
def test_each_bin_acts_as_a_dose_inside_itself(doses, bins):
    column = ActionColumn.by_quantile(pl.Series(doses), bins)
    assert len(column.values) <= bins
    assert column.encode(pl.Series(column.values)).tolist() == list(range(len(column.values)))


@given(st.lists(st.integers(0, 30), min_size=1), st.integers(0, 100))
def test_splits_are_a_partition_that_keeps_groups_together(groups, seed):
    groups = np.array(groups)
    splits = split_by_group(groups, seed)
    assert sorted(np.concatenate(splits)) == list(range(len(groups)))
    assert sum(len(set(groups[index])) for index in splits) == len(set(groups))
    assert len(splits.train) > 0


@given(st.integers(6, 60), st.integers(2, 5), st.integers(0, 100))
def test_folds_judge_every_episode_once_with_a_model_that_never_saw_its_group(n, folds, seed):
    groups = np.repeat(range(n + 3 * folds), 2)
    found = cross_fitting_folds(groups, seed, folds)
    assert sorted(np.concatenate([splits.test for splits in found])) == list(range(len(groups)))
    for splits in found:
        assert min(map(len, splits)) > 0
        assert sum(len(set(groups[index])) for index in splits) == len(set(groups))


def test_only_training_rows_shape_the_schema():
    rng = np.random.default_rng(0)
    table = {"id": range(200), "t": [0] * 200, "r": [1] * 200}
    table |= {"x": rng.random(200), "a": rng.random(200)}
    before = read(table, actions={"a": {"bins": 4}})
    held_out = ~np.isin(range(200), before.splits.train)
    table |= {"x": table["x"] + 100 * held_out, "a": table["a"] + 100 * held_out}
    assert read(table, actions={"a": {"bins": 4}}).schema == before.schema


def test_a_column_that_training_never_measured_stays_missing():
    feature = Feature.fit(pl.Series("lab", [None, None], dtype=pl.Float64), "observation")
    assert np.isnan(feature.encode(pl.Series([250.0]))).all()


def test_annotations_land_on_the_decision_of_their_action(tmp_path):
    path = tmp_path / "notes.csv"
    path.write_text("id,t,a,value\n1,2,0,4\n1,2,0,6\n1,3,2,9\n1,3,1,\n")
    logs = read(THREE, timing="same_window", annotations=str(path))
    expected = np.array([[5, NAN, NAN], [NAN, NAN, NAN]])
    assert logs.annotations.numpy() == pytest.approx(expected, nan_ok=True)
    assert logs.unused_annotations == {"left blank": 1, "of the logged action": 1}
    for row, message in [("1,9,0,1", "matches no row"), ("1,2,7,1", "not one of the actions")]:
        path.write_text(f"id,t,a,value\n{row}\n")
        with pytest.raises(InputError, match=f"notes.csv.*row 2.*{message}"):
            read(THREE, annotations=str(path))


@given(st.integers(0, 1000))
def test_scans_match_loops(seed):
    episodes = messy_logs(n=6, seed=seed).episodes.select(torch.tensor([4, 0, 2]))
    values, carry = episodes.reward[:, 0], torch.linspace(0.2, 1, episodes.n_rows)
    returns, known = values.clone(), episodes.obs.clone()
    for i in reversed(range(episodes.n_rows)):
        returns[i] += 0 if episodes.is_last[i] else carry[i] * returns[i + 1]
    for i in range(episodes.n_rows):
        known[i] = torch.where(known[i].isnan(), known[i - 1] if episodes.step[i] else 0, known[i])
    torch.testing.assert_close(episodes.accumulate(values, carry), returns)
    torch.testing.assert_close(episodes.carry_forward(episodes.obs, ~episodes.obs.isnan()), known)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"observations": [f"x{i}" for i in range(2001)]}, "limit of 2,000"),
        ({"actions": {f"a{i}": {"low": 0, "high": 1} for i in range(33)}}, "limit of 32"),
        ({"episode": None, "categorical": ["x"]}, "140 observed columns and categories"),
        ({"episode": None, "horizon": 2001}, "shorter data.horizon"),
    ],
)
def test_limits(keys, message):
    with pytest.raises(InputError, match=message):
        read({"id": 1, "t": range(200), "x": range(200), "a": [0, 1] * 100, "r": 1}, **keys)
