"""`recommend`, `export` and `what_if` give what `act` and the process do."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from plants import TANK_DEAD_TIME, TANK_GAIN, tank_table
from toys import BASIC, clinic_table, eager, messy_table, read

import worldmodel
from worldmodel.advice import recommend
from worldmodel.export import to_onnx
from worldmodel.guardian import Guardian
from worldmodel.logs.config import DataConfig
from worldmodel.logs.histories import Histories
from worldmodel.pipeline.cli import main
from worldmodel.safety import GuardConfig

RULES = {"calm": "mode = 'manual' and a = 'on' and dose > 0", "slow": "dose - previous_dose > 0.6"}


def guarded(**keys):
    """A policy with every kind of column, rules and a guardian, and its table."""
    table, roles = messy_table(60)
    logs = read(table, rules=RULES, **roles | keys | {"horizon": 5})
    policy = eager(logs)
    policy.rule.temperature.fill_(200)
    guardian = Guardian.fit(
        GuardConfig(false_alarms=0.2), logs.schema, logs.split("train"), logs.split("test")
    )
    policy.model.guard = policy.model.guard._replace(guardian=guardian)
    return policy, table, DataConfig(**BASIC | roles | keys)


def onnx_steps(graph, rows, seed=3):
    """As docs/deploying.md says to run it. `rows` holds a frame of the episodes for each step."""
    session = onnxruntime.InferenceSession(graph)
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    n, generator = len(rows[0]), torch.Generator().manual_seed(seed)
    state = np.zeros((n, session.get_inputs()[2].shape[1]))
    action = np.full((n, len(about["action"])), np.nan)
    for row in rows:
        coded = [
            row[name].replace_strict({"": None} | {w: i for i, w in enumerate(words)}, default=-1)
            if (words := about["categories"].get(name))
            else row[name]
            for name in about["observation"]
        ]
        inputs = {"observation": pl.DataFrame(coded).cast(pl.Float64).to_numpy(), "state": state}
        inputs |= {
            "previous": action,
            "random": torch.rand(n, generator=generator).double().numpy(),
        }
        action, probabilities, supported, state = session.run(None, inputs)
        yield torch.from_numpy(action), probabilities, supported


def assert_exported(policy, graph, table):
    for n in (1, 2, 13):
        rows, state = [table[i * n : (i + 1) * n] for i in range(7)], policy.start(n, seed=3)
        for row, (action, probabilities, supported) in zip(
            rows, onnx_steps(graph, rows), strict=True
        ):
            advice, state = policy.act(row.to_dict(), state)
            for name, values in policy.coder.named(action).items():
                assert values.tolist() == pytest.approx(advice[name].tolist(), abs=1e-4)
            assert supported.tolist() == state.supported.tolist()
            if hasattr(state, "probabilities"):
                assert probabilities == pytest.approx(state.probabilities.numpy(), abs=1e-4)


def test_an_exported_policy_matches_act():
    policy, table, _ = guarded()
    graph = to_onnx(policy)
    assert_exported(
        policy,
        graph,
        table.with_columns(pl.col("mode").replace("auto", "new").shift(1).fill_null("manual")),
    )
    assert str(Path(worldmodel.__file__).parent).encode() not in graph


@pytest.mark.slow
def test_an_exported_continuous_policy_matches_act(tank_run, tmp_path):
    assert main(["export", str(tank_run.path), "--out", str(tmp_path / "policy.onnx")]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["policy.onnx"]
    table = tank_table(100, seed=4).with_columns(pl.col("level").clip(upper_bound=1.9))
    assert_exported(tank_run.policy, (tmp_path / "policy.onnx").read_bytes(), table)


@pytest.mark.parametrize("timing", ["observe_then_act", "same_window"])
def test_recommend_is_act_after_the_logged_actions(timing):
    policy, table, data = guarded(timing=timing)
    table = table.drop("r", "done").sample(fraction=1, shuffle=True, seed=0)
    advice = recommend(policy, Histories.read(data, policy.schema, table), data, seed=0)
    assert advice.select("id", "t").equals(table.select("id", "t"))
    assert 0 < advice["supported"].mean() < 1
    for episode in range(6):
        rows, given = (frame.filter(id=episode).sort("t") for frame in (table, advice))
        state, done = policy.start(1), rows.shift(int(timing == "observe_then_act"))
        for i in range(len(rows)):
            _, state = policy.act(rows[i].to_dict(), state, done[i].to_dict())
            chosen = policy.schema.encode_actions(given[i].to_dict())
            assert given["probability"][i] == pytest.approx(
                state.probabilities[0, chosen].item(), abs=1e-4
            )
            assert given["supported"][i] == state.supported_actions[0, chosen]


def test_recommend_on_a_series(tank_run):
    table, policy = tank_table(30, seed=2, dither=0.1), tank_run.policy
    table = table.with_columns(valve=pl.when(pl.col("t") != 12).then("valve"))
    state, valves = policy.start(1), []
    for i in range(len(table)):
        action, state = policy.act(table[i].to_dict(), state, table.shift()[i].to_dict())
        valves.append(action["valve"][0])
    assert tank_run.recommend(table)["valve"].to_list() == pytest.approx(valves, abs=1e-4)


def test_recommend_writes_text_as_text(clinic_run, tmp_path, capsys):
    table = (
        clinic_table(4).drop("cured").with_columns(stay="=cmd|" + pl.col("stay").cast(pl.String))
    )
    table.write_csv(tmp_path / "new.csv")
    line = [
        "recommend",
        str(clinic_run.path),
        str(tmp_path / "new.csv"),
        "--out",
        str(tmp_path / "a.csv"),
    ]
    assert main(line) == 0
    advice = pl.read_csv(tmp_path / "a.csv")
    assert advice.columns == ["stay", "hour", "drug", "probability", "supported"]
    assert advice["stay"][0] == "'=cmd|0"
    assert advice["drug"][1::3].to_list() == table["culture"][::3].to_list()
    assert main(line) == 2
    table.with_columns(drug=pl.lit("green")).write_csv(tmp_path / "new.csv")
    assert main([*line, "--overwrite"]) == 2
    assert "column 'drug', row 2: 'green' is not one of the actions" in capsys.readouterr().err


def test_what_if_knows_which_drug_cures(clinic_run, tmp_path):
    history = {
        "culture": ["red", "pending"],
        "level": [10, 10],
        "age": [50, 50],
        "drug": ["rest", None],
    }
    forecast = clinic_run.what_if(history, {d: {"drug": [d, "rest"]} for d in ("red", "blue")})
    level = forecast.table.filter(column="level", step=1)
    assert level["mean"].to_list() == pytest.approx([16, 10], abs=0.7)
    assert (level["high"] - level["low"]).to_list() == pytest.approx([3.3, 3.3], abs=1.5)
    total = forecast.table.filter(column="total reward", step=2)["mean"]
    assert total.to_list() == pytest.approx([0.8, 0.0], abs=0.1)
    forecast.plot(tmp_path / "course.png")
    assert (tmp_path / "course.png").stat().st_size > 5000
    for plan, message in [({"drug": ["green"]}, "not an action"), ({"age": [3]}, "can set only")]:
        with pytest.raises(worldmodel.InputError, match=message):
            clinic_run.what_if(history, plan)


def test_what_if_shows_the_gain_after_the_dead_time(tank_run):
    plans = {str(v): {"valve": [v] * 25, "inflow": 0.1} for v in (0.0, 0.5)}
    table = tank_run.what_if(tank_table(100, seed=3), plans).table.filter(column="level")
    change = table["mean"][25:] - table["mean"][:25]
    assert change[:TANK_DEAD_TIME].abs().max() < 0.02
    assert change[-1] == pytest.approx(0.5 * TANK_GAIN, rel=0.1)
    assert table["mean"][24] == pytest.approx(0.1, abs=0.08)
