import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from toys import CLINIC, clinic_table, clinic_value, random_model, read

import worldmodel
from controllers import DoubleDQN
from controllers.audit import Audit, Demands
from controllers.cpo import conjugate_gradient, constrained_step
from controllers.finetune import FineTune
from controllers.lagrangian import Prices
from controllers.validation import Earlier
from evaluation import conduct
from evaluation.costs import CostModel
from evaluation.intervals import Interval
from evaluation.limits import overrule, status
from evaluation.verdict import Findings
from worldmodel import rollout
from worldmodel.beliefs import Beliefs
from worldmodel.logs.summary import summarise
from worldmodel.pipeline import sources
from worldmodel.pipeline.config import load_config
from worldmodel.pipeline.runner import run_stages
from worldmodel.processes.overdose import TOXIC
from worldmodel.processes.rollouts import following, log_episodes
from worldmodel.safety import Constraint

DRUGS = "drug <> 'rest'"
STEPS = {"id": [1, 1, 1, 2, 2], "t": [0, 1, 2, 0, 1], "x": [95, 90, 91, 99, 80], "r": [0] * 5}


def test_costs_follow_the_timing_and_a_missing_one_is_never_zero():
    logs = read(STEPS | {"a": [0, 2, 1, 1, 0]}, costs={"low": "next_x < 92", "dose": "a"})
    low, dose = logs.episodes.cost.T
    assert (low.nan_to_num(-1).tolist(), dose.tolist()) == ([1, 1, -1, 1, -1], [0, 2, 1, 1, 0])
    assert "low: 1.5 recorded an episode; missing 2" in summarise(logs)
    beliefs = Beliefs.of(random_model(logs), logs.episodes, 1.0)
    model = CostModel(beliefs)
    assert model.filled(beliefs)[:, 0].tolist() == [1] * 5
    assert model(beliefs.situation)[0, 1].tolist() == pytest.approx([0, 1, 2], abs=0.02)


def test_the_papers_measures_have_their_exact_values():
    columns = STEPS | {"a": [0, 2, 1, 1, 0], "r": [0, 0, -1, 0, 1]}
    logs = read(columns, costs={"low": "next_x < 92"})
    model = random_model(logs)
    beliefs = Beliefs.of(model, logs.episodes, 1.0)
    policy, steps = torch.tensor([[0.5, 0.3, 0.2]] * 7), {"s": conduct.logged_steps(model, beliefs)}
    assert conduct.concordance(beliefs, policy)["policy"] == pytest.approx(1.8 / 5)
    found = conduct.intensification(model, beliefs, policy, 0)
    assert found == pytest.approx({"decisions": 3, "logged": 1 / 3, "policy": (0.5 + 0 + 0.2) / 3})
    assert conduct.action_change(model, steps)["s"]["norm"] == pytest.approx(4 / 3)
    assert conduct.mortality(model, logs.episodes, steps) == {"outcome": -1, "s": 0.5}


@pytest.mark.parametrize(
    ("excess", "step"),
    [
        ([-2.0], [1, 0]),
        ([0.0], [0.5**0.5, -(0.5**0.5)]),
        ([9.0], [-(0.5**0.5)] * 2),
        ([0, -0.5], [0.5, -0.5]),
    ],
)
def test_the_constrained_step_is_free_then_bound_then_a_recovery(excess, step):
    """Maximise x within the unit circle, subject to x + y <= -excess and perhaps -y <= 0.5."""
    slopes = torch.tensor([[1.0, 0], [1, 1], [0, -1]])[: 1 + len(excess)]
    found = constrained_step(slopes @ slopes.T, torch.tensor(excess), radius=0.5) @ slopes
    assert found.tolist() == pytest.approx(step, abs=0.01)


def test_conjugate_gradients_solve_a_small_system():
    matrix = torch.tensor([[4.0, 1], [1, 3]])
    found = conjugate_gradient(matrix.mv, torch.tensor([1.0, 2]))
    assert found.tolist() == pytest.approx([1 / 11, 7 / 11], abs=1e-5)


def test_prices_find_their_limits_and_a_slack_one_falls_to_zero():
    prices = Prices(torch.tensor([0.0, 0.1, 0.1]), least_step=0.001)
    for _ in range(30):
        prices.move(torch.tensor([3.0, 0.004, -1.0]) - prices.level)
    assert prices.level.tolist() == pytest.approx([3, 0.004, 0], rel=0.02)


def test_the_rest_of_a_cut_episode_counts_towards_the_logged_cost():
    columns = {
        "id": np.arange(80) // 2,
        "t": np.arange(80) % 2,
        "x": np.arange(80.0),
        "r": [0] * 80,
    }
    columns |= {"a": [0, 1] * 40, "done": [False] * 80}
    logs = read(columns, costs={"time": "1"}, terminated="done", horizon=5)
    beliefs = Beliefs.of(model := random_model(logs), logs.episodes, 0.5)
    audit = Audit(model, beliefs, beliefs, Demands({"time": Constraint(cost="1", limit="logged")}))
    reading = audit.read(lambda at: at.practice)
    assert [audit.limit.item(), reading.estimate.item()] == pytest.approx([5, 5])
    assert reading.excess < 0


@pytest.mark.parametrize("is_device", [False, True])
def test_a_rollout_counts_only_until_it_ends(monkeypatch, is_device):
    monkeypatch.setattr(rollout, "can_look", lambda _: not is_device)
    columns = {"id": [0] * 70, "t": range(70), "x": np.arange(70.0), "r": [0] * 70}
    logs = read(columns | {"a": [0, 1] * 35, "done": [False] * 70}, terminated="done", horizon=80)
    beliefs = Beliefs.of(model := random_model(logs), logs.episodes, 1.0)

    def steps_from(points, discount):
        seen = [*rollout.visits(model, lambda at, _: at.practice, beliefs, points, 80, discount)]
        total = torch.zeros(len(points))
        for visit in seen:
            visit.add_to(total, torch.ones(len(visit.among)))
        steps = rollout.while_running((visit.state, visit.running) for visit in seen).step
        assert (len(steps), steps.max() < 80) == (total.sum(), True)
        return total

    assert steps_from(torch.tensor([0, 69, 10, 16]), 1.0).tolist() == [80, 11, 70, 64]
    assert steps_from(torch.zeros(1000).long(), 0.5).mean() == pytest.approx(2, abs=0.15)


def test_a_cost_that_is_a_coin_toss_has_the_margin_of_its_logged_mean():
    rng, n = np.random.default_rng(0), 900
    columns = {"id": range(n), "t": [0] * n, "x": [1.0] * n, "r": [0] * n}
    columns |= {"a": rng.integers(2, size=n), "bleed": rng.integers(2, size=n)}
    logs = read(columns, costs={"bleed": "bleed"}, horizon=1)
    beliefs = Beliefs.of(model := random_model(logs), logs.episodes, 1.0)
    audit = Audit(model, beliefs, beliefs, Demands({"bleed": Constraint(cost="bleed", limit=1)}))
    assert audit.read(lambda at: at.practice).margin.item() == pytest.approx(3 * 0.5 / 30, rel=0.02)


FOUND = Findings(
    Interval(1.0, 0.8, 1.2), Interval(0.1, -0.1, 0.3), Interval(0), {}, 99, 99, 0, 0, (0, 2), 0.5
)


@pytest.mark.parametrize(
    ("limit", "changes", "expected"),
    [
        (1.3, {}, "met"),
        (1.1, {}, "unconfirmed"),
        (0.9, {}, "exceeded"),
        (0.7, {}, "broken"),
        ("logged", {}, "exceeded"),
        (1.3, {"ess": 9}, "unconfirmed"),
        (1.3, {"imputed": 0.5}, "unconfirmed"),
        (0.7, {"policy": Interval(1.0)}, "exceeded"),
    ],
)
def test_only_a_limit_that_seems_kept_leaves_a_better(limit, changes, expected):
    assert status(replace(FOUND, **changes), limit) == expected
    row = {"limit": limit, "status": expected, "policy": {"value": 1.0}, "training": None}
    results = {"verdict": "better", "reasons": [], "constraints": {"dose": row}}
    results |= overrule(results)
    assert (results["verdict"] == "better") == (expected in ("met", "unconfirmed"))
    assert any("dose" in reason for reason in results["reasons"]) == (expected != "met")


def test_fine_tuning_is_undone_if_it_breaks_any_limit_that_was_kept():
    logs = read(STEPS | {"a": [0, 2, 1, 1, 0]}, costs={"time": "1", "dose": "a"})
    model, controller = random_model(logs).requires_grad_(False), DoubleDQN(width=4)
    limits = {name: Constraint(cost="", limit=-1) for name in ("time", "dose")}
    controller.demands = Demands(limits)
    controller.prepare(model, beliefs := Beliefs.of(model, logs.episodes, 1.0), beliefs)
    controller.updates_per_epoch = 1
    for was_feasible in (True, False):
        findings = {"time": {"feasible": False}, "dose": {"feasible": was_feasible}}
        controller.lagrangian.findings, stage = findings, FineTune()
        stage.prepare(controller, Earlier.of(beliefs, *controller.read(beliefs)))
        stage.on_train_end()
        assert stage.outcome["keeps_limits"] != was_feasible
        assert stage.outcome["keeps_limits"] or not stage.outcome["kept"]


def limited(clinic_run, tmp_path, stages, **settings):
    """New stages on the run's model, which no constraint changes."""
    skipped = shutil.ignore_patterns("controller", "finetune", "re*")
    folder = shutil.copytree(clinic_run.path, tmp_path / "run", ignore=skipped)
    quick = {"controller.trainer.max_epochs": 4, "finetune.trainer.max_steps": 30}
    config = load_config({"discount": 1.0, "data": CLINIC}, quick | settings)
    for stage in stages:
        run_stages(config, folder, stage, frame=clinic_table())
    return worldmodel.load(folder)


def drugs_given(policy):
    """The mean number of drugs in a true episode, and its value."""

    class Counting:
        start, total = policy.start, 0.0

        def act(self, seen, state):
            action, state = policy.act(seen, state)
            self.total += (action["drug"] != "rest").mean()
            return action, state

    value = clinic_value(counting := Counting())
    return counting.total, value


@pytest.mark.parametrize(
    "name", ["DoubleDQN", *(pytest.param(name, marks=pytest.mark.slow) for name in ("CQL", "CPO"))]
)
@pytest.mark.usefixtures("undrawn")
def test_controllers_spend_a_budget_where_it_pays(clinic_run, tmp_path, name):
    """With d drugs an episode, the best value is 0.1 + 0.7 d."""
    stages = ["controller", "finetune", "evaluate"] if name == "DoubleDQN" else ["controller"]
    settings = {"constraints.drugs": {"cost": DRUGS, "limit": 0.6}, "controller.class_path": name}
    run = limited(clinic_run, tmp_path, stages, **settings)
    drugs, value = drugs_given(run.policy)
    assert 0.45 < drugs < 0.6
    assert value > 0.1 + 0.7 * drugs - 0.04
    assert run.limits["drugs"]["feasible"]
    assert run.limits["drugs"]["reached"] == pytest.approx(drugs, abs=0.03)
    if run.results:
        judged = run.results["constraints"]["drugs"]
        assert judged["policy"]["low"] < drugs < judged["policy"]["high"]
        assert judged["logged"]["low"] < 2 < judged["logged"]["high"]
        assert run.results["conduct"]["mortality"]["model_policy"] == pytest.approx(
            0.9 - 0.8 * drugs, abs=0.06
        )
        assert "Policy (model-based)" in (run.path / "report.html").read_text()


def test_an_infeasible_limit_is_reported_with_the_nearest(clinic_run, tmp_path, caplog):
    """Every first step has a culture, whatever is done."""
    constraint = {"cost": f"(culture <> 'pending') + ({DRUGS})", "limit": 0.5}
    settings = {"constraints.work": constraint, "controller.trainer.max_epochs": 2}
    run = limited(clinic_run, tmp_path, ["controller"], **settings)
    assert not run.limits["work"]["feasible"]
    assert run.limits["work"]["reached"] == pytest.approx(1, abs=0.05)
    assert "a limit of 0.5 is infeasible" in caplog.text
    (run.path / "controller" / "guard.json").unlink()
    with pytest.raises(worldmodel.InputError, match=r"guard\.json: missing or damaged"):
        worldmodel.load(run.path)


@pytest.mark.usefixtures("undrawn")
@pytest.mark.slow
def test_the_guard_steers_away_from_a_region_that_the_model_finds_attractive(tmp_path):
    """The top dose throughout is worth -0.28, and practice 0.3."""
    quick = {"process.episodes": 400, "model.width": 32, "model.memory": 8}
    quick |= {"model.trainer.max_epochs": 5, "controller.population": 256}
    config = load_config("overdose", quick)
    for stage in ("model", "controller"):
        run_stages(config, tmp_path, stage)
    run = worldmodel.load(tmp_path)
    env = config.process.make(300)
    played = log_episodes(env, following(run.policy, env, 0), 1)
    assert run.limits["outside support"]["price"] > 0
    assert played["level"].max() < TOXIC
    assert (value := played["reward"].sum() / 300) > 0.55
    # A critic that neglected the states where it is most wrong would drift down to 0.37.
    start = Beliefs.of(run.model, sources.read(config).split("test"), 1.0)
    planned = (start.apply(run.critic) * start.apply(run.rule)).sum(-1)[start.episodes.first_rows]
    assert planned.mean() == pytest.approx(value, abs=0.08)
