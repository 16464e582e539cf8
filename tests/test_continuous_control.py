"""Continuous controllers against known optima, their limits, and their evaluation."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from plants import DOSING, TANK, dosing_table, fitted, play_tank, relief, tank_table
from toys import BASIC, messy_table

import worldmodel
from controllers.audit import Demands
from controllers.continuous import Backprop
from controllers.continuous.base import Checkpoint
from controllers.continuous.limits import Reading
from evaluation.continuous.stretches import block_length
from worldmodel.continuous.actor import Actor, Law, Pid
from worldmodel.continuous.pilot import Pilot
from worldmodel.continuous.policy import ContinuousPolicy
from worldmodel.guardian import Guard
from worldmodel.logs.expressions import Expression
from worldmodel.logs.rulebook import Rulebook
from worldmodel.pipeline.config import load_config
from worldmodel.pipeline.runner import run_stages
from worldmodel.pipeline.studies import control

pytestmark = pytest.mark.usefixtures("undrawn")


def epochs(model, controller, finetune=1, **own):
    stages = {"model": model, "controller": controller, "finetune": finetune}
    sections = {stage: {"trainer": {"max_epochs": n}} for stage, n in stages.items()}
    return sections | {"controller": sections["controller"] | own}


def trained(folder, config, table):
    for stage in ("model", "controller"):
        run_stages(load_config(config, {}), folder, stage, frame=table)
    return worldmodel.load(folder)


def test_a_series_is_controlled_but_only_the_model_vouches(tank_run):
    levels, valves = play_tank(tank_run.policy)
    # Holding the valve at 0.5, which is the best constant, leaves a squared error of 0.08.
    assert np.square(levels[20:] - 1).mean() < 0.04
    assert np.abs(np.diff(valves, axis=0, prepend=0)).max() <= 0.4 + 1e-12
    results = tank_run.results
    assert (results["verdict"], results["policy"]["estimator"]) == ("inconclusive", "model")
    assert results["difference"]["low"] is None
    assert results["difference"]["value"] > 5
    assert "Only the world model" in results["reasons"][0]
    assert results["estimates"]["fqe"]["value"] == pytest.approx(results["policy"]["value"], abs=4)
    assert results["prediction"]["model"] < results["prediction"]["persistence"] / 2
    assert results["conduct"]["valve"]["travel"]["model_policy"] < 0.4
    page = (tank_run.path / "report.html").read_text()
    assert all(f"<h2>{title}" in page for title in ("Step responses", "Free-running", "Proposed"))
    check_env(tank_run.env(), skip_render_check=True)


def test_the_guardian_hands_a_strange_state_to_practice(tank_run):
    policy = tank_run.policy
    action, state = policy.act({"level": [0.5, 9.0], "inflow": [0, 0]}, policy.start(2))
    assert state.supported.tolist() == [True, False]
    assert action["valve"][1] == pytest.approx(-0.3 * 9, abs=0.8)


@pytest.mark.slow
def test_a_limit_is_kept_in_the_true_process(tmp_path):
    limit = {"high": {"cost": "next_level > 0.7", "limit": 0.3}}
    config = {"data": TANK, "constraints": limit, **epochs(1, 14, rollouts=12)}
    run = trained(tmp_path, config, tank_table())
    levels = play_tank(run.policy)[0][20:]
    assert run.limits["high"]["feasible"]
    assert 16 * (levels > 0.7).mean() <= 0.3
    assert levels.mean() > 0.35


@pytest.mark.parametrize(
    ("kind", "density"),
    [("Backprop", None), pytest.param("IQL", "density", marks=pytest.mark.slow)],
)
def test_mixed_actions_find_the_optimum_and_random_logs_confirm_it(tmp_path, kind, density):
    config = {"data": DOSING | {"propensity": density}, **epochs(12, 8, class_path=kind)}
    run = worldmodel.run(config, dosing_table(), out=tmp_path)
    weight = np.random.default_rng(9).normal(size=4000)
    action, _ = run.policy.act({"weight": weight}, run.policy.start(4000))
    value, results = relief(weight, **action).mean(), run.results
    assert value > 0.38
    assert (results["verdict"], results["policy"]["estimator"]) == ("better", "capped_wdr")
    assert results["policy"]["low"] < value < results["policy"]["high"] < value + 0.2
    assert results["logged"]["low"] < -1 < results["logged"]["high"]


def test_an_action_without_effect_is_never_called_better(tmp_path):
    table = dosing_table(1500).with_columns(relief=pl.col("relief").shuffle(0))
    results = worldmodel.run({"data": DOSING, **epochs(3, 2)}, table, out=tmp_path).results
    assert results["verdict"] == "inconclusive"


def test_what_feedback_alone_moved_is_left_to_practice(tmp_path):
    table = tank_table(800, dither=0.0, drift=0.04)
    run = worldmodel.run({"data": TANK, **epochs(1, 1)}, table, out=tmp_path)
    assert run.policy.held == ["valve"]
    assert "No action moved enough" in run.results["reasons"][0]
    advice = run.recommend(table)["valve"][20:]
    assert advice.to_numpy() == pytest.approx(table["valve"][20:].to_numpy(), abs=0.01)
    with pytest.raises(worldmodel.InputError, match="cannot tell"):
        run.what_if(table, {"open": {"valve": [1, 1]}, "shut": {"valve": [0, 0]}})


def untrained(rules=None, **law):
    stage, logs = fitted(tank_table(600), TANK)
    actor = Actor(stage.model, Law(width=4, base="none", **law))
    return ContinuousPolicy(Pilot(stage.model, actor, Guard(Rulebook(logs.schema, rules or {}))))


def test_the_recorded_price_is_that_of_the_checkpoint_that_is_kept():
    controller, actor = Backprop(), torch.nn.Linear(1, 1)
    controller.actor, controller.task = actor, SimpleNamespace(demands=Demands())
    controller.limits = SimpleNamespace(record=lambda _: None)
    controller.checkpoints = [
        Checkpoint(actor.state_dict(), Reading(torch.tensor(value), *torch.zeros(3, 1)), price)
        for value, price in [(1.0, 0.1), (3.0, 0.2), (2.0, 0.3)]
    ]
    controller.keep_best()
    assert controller.limits.price == 0.2


def test_the_pid_base_is_a_pid():
    policy = untrained(pid={"valve": Pid(measured="level", setpoint=1, p=0.5, i=0.1, d=0.2)})
    state, valves = policy.start(1), []
    for level in (0.0, 0.2, 0.6):
        action, state = policy.act({"level": [level], "inflow": [0]}, state)
        valves.append(action["valve"][0])
    # p e + i sum(e) - d change(level)
    assert valves == pytest.approx([0.6, 0.4 + 0.18 - 0.04, 0.2 + 0.22 - 0.08], abs=1e-5)
    with pytest.raises(worldmodel.InputError, match="not a numeric observation"):
        untrained(pid={"valve": Pid(measured="inflow", setpoint=1)})


def test_hard_rules_and_move_limits_hold_exactly():
    pid = {"valve": Pid(measured="level", setpoint=5, i=1)}
    policy = untrained({"spill": "level > 1 and valve > -1"}, pid=pid, max_change={"valve": 2.0})
    seen = {"level": [0, 0, 2, None], "inflow": [0] * 4}
    action, _ = policy.act(seen, policy.start(4), taken={"valve": [0.1, 2.5, 0, 0]})
    assert action["valve"][:2].tolist() == pytest.approx([2.1, 3], abs=1e-6)
    assert action["valve"][0] <= 2.1
    assert ((action["valve"][2:] <= -1) & (action["valve"][2:] > -1.2)).all()
    with pytest.raises(worldmodel.InputError, match="every action breaks"):
        policy.act({"level": [2], "inflow": [0]}, policy.start(1), taken={"valve": [2]})


def test_every_kind_of_column_goes_through_every_stage(tmp_path):
    table, roles = messy_table(80)
    roles["actions"]["dose"] = {"low": 0, "high": 1}
    table = table.with_columns(
        open=(pl.col("a") == "on") | (pl.col("x") > 50), end=pl.col("id") % 2
    )
    data = BASIC | roles | {"allowed": {"a": [None, "open"]}, "terminated": None, "outcome": "end"}
    data["reward"] = "r + next_lab - abs(dose - previous_dose) + (mode = 'auto')"
    config = {"data": data, "constraints": {"c": {"cost": "a = 'on'", "limit": "logged"}}}
    steps = {s: {"trainer": {"max_steps": 3}} for s in ("model", "controller", "finetune")}
    run = worldmodel.run(config | steps, table, out=tmp_path)
    assert run.model.sizes.exact == [False, True, True, False, False]
    advice = run.recommend(table)
    assert (advice.filter(~table["open"])["a"] == "off").all()
    assert advice["dose"].is_between(0, 1).all()
    assert np.isfinite(run.results["policy"]["value"])
    assert run.vector_env(3).reset(seed=0)[0].shape[0] == 3


@pytest.mark.usefixtures("hasty")
@pytest.mark.parametrize(
    ("preset", "size", "low", "high"),
    [("ventilator", {"episodes": 60}, -1000, -34 * 1.74), ("plant", {"steps": 1200}, 10, 20)],
)
def test_a_preset_is_scored_in_its_true_process(tmp_path, preset, size, low, high):
    steps = {f"{stage}.trainer.max_steps": 1 for stage in ("model", "controller")}
    config = load_config(preset, steps | {f"process.{key}": n for key, n in size.items()})
    for stage in ("model", "controller", "evaluate"):
        run_stages(config, tmp_path, stage)
    results = worldmodel.load(tmp_path).results
    assert low < results["true_value"] < high
    assert results["verdict"] == "inconclusive"


def test_a_comparison_has_its_value_and_a_slope():
    x = torch.tensor([-1.0, -0.1, 0.1, 1.0], requires_grad=True)
    for text, sign in [
        ("x > 0", 1),
        ("not (x > 0 or x > 9)", -1),
        ("case when x < 0 then 0 else 2 end", 1),
    ]:
        expression = Expression.parse(text, "cost")
        value = expression({"x": x})
        assert value.tolist() == expression({"x": x.detach()}).tolist()
        assert (sign * torch.autograd.grad(value.sum(), x)[0][1:3] > 0).all()


def test_blocks_grow_with_correlation():
    noise = torch.randn(2000)
    assert block_length(noise) == 1
    assert 20 < block_length(noise.unfold(0, 20, 1).mean(1)) < 80


def test_the_study_table():
    rows = [("best PID", -1, -2.0), ("optimum", -1, -1.0), ("own", 0, -1.2), ("own", 1, -1.4)]
    records = pl.DataFrame(rows, ["policy", "seed", "reward"], orient="row")
    table = control.describe(records.with_columns(setup=pl.lit("delay"), hottest=0.0, above=0.0))
    assert table.row(2)[2:5] == ("1.300 ± 0.141 (2)", "0.700 ± 0.141 (2)", pytest.approx(0.6))
