import copy
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import CLINIC, clinic_table, clinic_value, messy_logs, random_model, read

import worldmodel
from controllers import DoubleDQN, PolicyGradient
from controllers.finetune import SOFTEN, FineTune
from controllers.tuning import conditions
from controllers.tuning.backup import backup
from controllers.tuning.objectives import Batch, WeightedIS, objectives_for
from controllers.tuning.shrinkage import choose_pseudo_count
from controllers.validation import Earlier
from evaluation.annotations import Notes
from worldmodel import saved
from worldmodel.beliefs import Beliefs
from worldmodel.logs.config import DataConfig
from worldmodel.logs.reading import read_logs
from worldmodel.pipeline.config import load_config
from worldmodel.pipeline.fitting import Fitting
from worldmodel.pipeline.runner import run_stages
from worldmodel.policy import Policy
from worldmodel.tuples import take


def untrained(logs, discount=0.9, kind=DoubleDQN):
    """A controller and a model in which no weight is zero."""
    model, controller = random_model(logs).requires_grad_(False), kind(width=8)
    beliefs = Beliefs.of(model, logs.episodes, discount)
    controller.prepare(model, beliefs, beliefs)
    with torch.no_grad():
        for parameter in controller.critic.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model, controller, beliefs


def prepared(stage, controller):
    stage.prepare(
        controller, Earlier.of(controller.validation, *controller.read(controller.validation))
    )
    return stage


def numbered(logs):
    return replace(logs.episodes, source=torch.arange(logs.episodes.n_rows))


def test_the_decision_gradient_is_that_of_a_full_backup_on_average():
    model, controller, beliefs = untrained(messy_logs(horizon=5))
    stage, dynamics = prepared(FineTune(), controller), model.dynamics
    dynamics.tilt.requires_grad_(True)
    objective, episodes = stage.objectives[0], numbered(beliefs).select(torch.arange(3))
    batch = Batch.of(controller, beliefs, episodes)
    state = take(beliefs.state, batch.rows)

    def backups():
        every = [dynamics(state, torch.full_like(state.step, action)) for action in range(6)]
        return torch.stack([backup(model, p, state.step) for p in every], dim=1)

    def value(shift):
        policy = controller.rule.tilt(batch.q + shift, batch.now, SOFTEN).exp()
        return objective(policy, batch) - (policy * batch.q).sum() / 3

    stage.measure(objective, episodes.select(torch.arange(3).repeat(20_000)))[0].backward()
    for weight in (dynamics.tilt, dynamics.action.weight, dynamics.reward.terms.weight):
        direction, ends = weight.grad / weight.grad.norm(), []
        with torch.no_grad():
            start, original = backups(), weight.clone()
            for step in (0.002, -0.002):
                weight.copy_(original + step * direction)
                ends.append(value(backups() - start))
            weight.copy_(original)
        assert weight.grad.norm() == pytest.approx(float(ends[0] - ends[1]) / 0.004, rel=0.05)


def test_an_imagined_step_has_the_gradient_of_its_expected_worth():
    model, controller, beliefs = untrained(messy_logs())
    controller.critic.value.weight.data.normal_(0, 5)
    # Any baseline is unbiased, but one far from the values would drown the gradient in noise.
    usual = controller.read(beliefs)[0].mean()
    controller.imagination.cell_value = usual + torch.randn(5) / 10
    rows = torch.arange(4).repeat(40_000)

    def worth():
        torch.manual_seed(1)
        start = take(beliefs.state, rows), beliefs.episodes.obs[rows]
        steps = conditions.branch(controller, *start, length=1)
        return conditions.first_choice(controller, steps).advantage.mean()

    for weight in (model.dynamics.observation.own.bias, model.dynamics.reward.end.bias):
        (slope,) = torch.autograd.grad((weight.requires_grad_(), worth())[1], weight)
        weight.requires_grad_(False).add_(0.2 * slope / slope.norm())
        above = worth()
        weight.sub_(0.4 * slope / slope.norm())
        assert slope.norm() == pytest.approx(float(above - worth()) / 0.4, rel=0.1, abs=0.008)


@pytest.fixture
def two_episodes():
    """Logged with chance 1/2: actions 0, 1 with rewards 1, 2; and action 1 with reward 4."""
    ids = np.repeat(np.arange(80), [2, 1] * 40)
    actions = [0, 1, 1, *np.random.default_rng(0).integers(2, size=117).tolist()]
    columns = {"id": ids, "t": [0, 1, 0] * 40, "x": [1.0, 2, 3] * 40, "r": [1.0, 2, 4] * 40}
    logs = read(columns | {"a": actions, "p": [0.5] * 120}, propensity="p")
    _, controller, beliefs = untrained(logs, discount=0.5)
    batch = Batch.of(controller, beliefs, numbered(beliefs).select(torch.arange(2)))
    return controller, beliefs, batch, torch.tensor([[0.25, 0.75]] * 3)


def test_the_importance_sampling_objective_has_its_exact_value(two_episodes):
    _, logs, batch, policy = two_episodes
    # The weights are 1/2 then 3/4, and 3/2.
    weighted = (0.5 * 1 + 1.5 * 4) / 2 + 0.5 * (0.75 * 2) / 2.25
    penalty = logs.scale / (2**2 / (0.5**2 + 1.5**2) + 1) ** 0.5
    assert WeightedIS(logs, 2.0)(policy, batch) == pytest.approx(weighted - 2 * penalty)


def test_with_every_action_annotated_the_objective_needs_no_propensity(two_episodes):
    controller, logs, batch, policy = two_episodes
    values = torch.full((120, 2), 10.0).scatter(1, logs.episodes.action[:, None], torch.nan)
    objective, _ = objectives_for("c_pdis", 0.0, controller, Notes(values, follow_logged=False))
    first = 0.25 * (1 + 0.5 * (0.75 * 2 + 0.25 * 10)) + 0.75 * 10
    assert objective(policy, batch) == pytest.approx((first + 0.75 * 4 + 0.25 * 10) / 2, rel=1e-5)


@pytest.fixture(scope="module")
def blind(clinic_run, tmp_path_factory):
    """A controller planned in a model that has forgotten what the drugs do."""
    torch.manual_seed(0)
    logs = read_logs(DataConfig(**CLINIC), frame=clinic_table())
    model = saved.load_model(clinic_run.path / "model")
    model.dynamics.action.weight.zero_()
    model.encoder.action.weight.zero_()
    train, validation = (Beliefs.of(model, logs.split(n), 1.0) for n in ("train", "validation"))
    planner = Fitting(
        "controller", {"trainer": {"max_epochs": 3}}, "", tmp_path_factory.mktemp("b")
    )
    planner.module.prepare(model, train, validation)
    planner.fit()
    planner.module.trainer = None
    return planner.module


@pytest.mark.slow
def test_the_value_gradient_alone_repairs_a_model_that_is_blind_to_actions(blind, tmp_path):
    """With the likelihood off, only the gradient through the planner can teach what drugs do.

    Nothing then holds the model back, so at three times this rate some models overshoot.
    """
    controller = copy.deepcopy(blind)
    model = controller.imagination.simulator.model
    before, encoder = clinic_value(Policy(model, controller.rule)), copy.deepcopy(model.encoder)
    tuner = Fitting("finetune", {"likelihood_weight": 0, "learning_rate": 1e-4}, "", tmp_path)
    prepared(tuner.module, controller)
    tuner.fit()
    assert before < 0.3
    assert clinic_value(Policy(model, controller.rule)) > 0.6
    assert model.dynamics.action.weight.any()
    torch.testing.assert_close(model.encoder.state_dict(), encoder.state_dict())


@pytest.mark.parametrize(
    ("objective", "gradient", "condition"),
    [
        ("dr", gradient, condition)
        for gradient in ("unrolled", "identity", "woodbury")
        for condition in ("bellman", "policy_gradient")
    ]
    + [("wis", "backup", None)],
)
def test_every_gradient_and_objective_agrees_on_what_the_model_lacks(
    blind, objective, gradient, condition
):
    def direction(**settings):
        stage = prepared(FineTune(**settings), copy.deepcopy(blind))
        for _ in range(6):
            stage.measure(stage.objectives[0], next(stage.batches))[0].backward()
        return stage.dynamics.action.weight.grad.flatten()

    own = direction(objective=objective, gradient=gradient, condition=condition)
    assert torch.cosine_similarity(own, direction(), 0) > 0.5


def test_harmful_fine_tuning_is_undone(clinic_run, tmp_path, monkeypatch):
    folder = shutil.copytree(clinic_run.path, tmp_path / "run")
    prepare = FineTune.prepare

    def sabotage(stage, *arguments):
        prepare(stage, *arguments)
        stage.dynamics.reward.span.neg_()

    monkeypatch.setattr(FineTune, "prepare", sabotage)
    config = load_config(folder / "config.yaml", {"finetune.trainer.max_epochs": 2})
    run_stages(config, folder, "finetune", overwrite=True, frame=clinic_table())
    run, first = saved.load_run(folder), saved.load_run(folder, "controller")
    assert not run.tuning["kept"]
    for part in ("model", "rule", "critic"):
        torch.testing.assert_close(
            getattr(run, part).state_dict(), getattr(first, part).state_dict()
        )


def test_before_and_after_are_reported_and_both_splits_are_logged(clinic_run):
    tuning, page = clinic_run.results["finetune"], (clinic_run.path / "report.html").read_text()
    assert tuning["focus"] is None
    assert tuning["after"]["value"] == clinic_run.results["policy"]["value"]
    assert tuning["before"]["low"] < 0.8 < tuning["before"]["high"]
    assert tuning["after"]["prediction"] == pytest.approx(tuning["before"]["prediction"], rel=0.05)
    assert tuning["before"]["prediction"] == pytest.approx(
        clinic_run.results["prediction"]["model"]
    )
    assert "<td>Before</td>" in page
    board = EventAccumulator(str(clinic_run.path / "tensorboard/finetune/version_0")).Reload()
    train, validation = (board.Scalars(f"objective/{n}")[-1].value for n in ("train", "validation"))
    assert train != validation
    assert train == pytest.approx(validation, abs=0.15)


@pytest.mark.usefixtures("undrawn")
@pytest.mark.slow
def test_a_small_model_is_fitted_again_on_the_columns_that_matter(tmp_path):
    """One dose heals each kind of wound, a step later. Thirty other columns crowd that out."""
    rng, n = np.random.default_rng(0), 5000
    wound, dose = rng.integers(6, size=n), rng.integers(6, size=(n, 2))
    healed, noise = dose[:, 0] == wound, rng.normal(size=(30, n))
    others = {f"x{i}": np.c_[x, noise[i - 1]].ravel() for i, x in enumerate(noise)}
    table = pl.DataFrame(
        others
        | {
            "id": np.repeat(np.arange(n), 2),
            "wound": np.c_[wound, np.where(healed, 6, 7)].ravel(),
            "dose": dose.ravel(),
            "reward": np.repeat(healed, 2),
        }
    )
    data = {"episode": "id", "timing": "observe_then_act", "observations": ["wound", *others]}
    config = {
        "discount": 1.0,
        "data": data | {"actions": {"dose": "categorical"}, "outcome": "reward"},
        "model": {
            "width": 6,
            "memory": 2,
            "members": 0,
            "learning_rate": 0.01,
            "trainer": {"max_epochs": 5},
        },
        "controller": {
            "width": 32,
            "population": 128,
            "batch_size": 256,
            "trainer": {"max_epochs": 6},
        },
        "finetune": {"trainer": {"max_epochs": 1}},
    }
    run = worldmodel.run(config, table, out=tmp_path)

    def value(policy):
        advice, _ = policy.act(table.gather_every(2).to_dict(), policy.start(n))
        return (advice["dose"] == wound).mean()

    assert run.tuning["focus"] == ["wound"]
    before, after = value(saved.load_run(tmp_path, "controller").policy), value(run.policy)
    assert before < 0.6
    assert after > (1 + before) / 2
    assert run.results["finetune"]["before"]["value"] == pytest.approx(before, abs=0.08)
    assert run.results["policy"]["value"] == pytest.approx(after, abs=0.08)


@pytest.mark.parametrize(("effect", "lowest", "highest"), [(0.0, 1600, 1e4), (0.1, 50, 200)])
def test_shrinkage_follows_the_size_of_local_effects(effect, lowest, highest):
    effects = effect * torch.randn(1000)
    pairs = [torch.randint(1000, (100_000,)) for _ in range(2)]
    chosen = choose_pseudo_count(
        *[(effects[pair] + torch.randn(len(pair)), pair) for pair in pairs]
    )
    assert lowest <= chosen <= highest


@pytest.mark.parametrize("gradient", ["backup", "unrolled", "identity", "woodbury"])
def test_the_value_of_an_actor_reaches_the_model_and_not_the_planner(gradient):
    model, controller, _ = untrained(messy_logs(), kind=PolicyGradient)
    stage = prepared(FineTune(gradient=gradient), controller)
    stage.measure(stage.objectives[0], next(stage.batches))[0].backward()
    assert 0 < model.dynamics.action.weight.grad.norm() < torch.inf
    assert all(weight.grad is None for weight in controller.parameters())
