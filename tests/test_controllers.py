import copy
import shutil
from dataclasses import replace

import pytest
import torch
from toys import (
    CLINIC,
    CLINIC_LOGGED,
    CLINIC_OPTIMUM,
    clinic_table,
    clinic_value,
    messy_logs,
    random_model,
)

import worldmodel
from controllers import DoubleDQN
from controllers.base import Transition
from controllers.finetune import SOFTEN, FineTune, choose_pseudo_count
from controllers.replay import Replay
from controllers.validation import restraint
from evaluation.estimators import one_step_dr
from worldmodel import saved
from worldmodel.beliefs import Beliefs
from worldmodel.logs.config import DataConfig
from worldmodel.logs.reading import read_logs
from worldmodel.networks import ActionValues, take
from worldmodel.pipeline.fitting import Fitting
from worldmodel.policy import Policy
from worldmodel.rule import Rule
from worldmodel.training import minimise

PRACTICE = torch.tensor([[0.7, 0.2999, 0.0001]])


def test_the_rule_departs_from_practice_only_for_a_supported_gain():
    rule = Rule(ActionValues(1, 1, 3, 4), (3,), temperature=0.01, rare=0.003)

    def policy(*q):
        return rule.tilt(torch.tensor([q]), PRACTICE).exp()[0]

    torch.testing.assert_close(policy(5.0, 5.0, 5.0), PRACTICE[0])
    odds, toll = policy(0.0, 0.03, 0.0), 0.5 * (1 / 0.2999 - 1)
    assert odds[1] / odds[0] == pytest.approx(torch.e ** (3 - toll) * 0.2999 / 0.7, rel=1e-3)
    assert policy(0.0, 0.0, 1.0)[2] < 0.001
    rule.trust.zero_()
    torch.testing.assert_close(policy(0.0, 9.0, 0.0), PRACTICE[0])


def test_a_column_left_to_practice_keeps_its_logged_odds():
    rule = Rule(ActionValues(1, 1, 4, 4), (2, 2), temperature=0.001)
    rule.left[1] = True
    policy = rule.tilt(torch.tensor([[0.0, 0.2, 1.0, 1.5]]), torch.tensor([[0.1, 0.4, 0.3, 0.2]]))
    assert policy.exp()[0].tolist() == pytest.approx([0, 0, 0.6, 0.4], abs=1e-4)


def test_only_effects_that_show_in_validation_logs_are_trusted():
    logs = messy_logs(n=400, reward="3 * (a = 'on') + r", horizon=1)
    beliefs = Beliefs.of(random_model(logs), logs.episodes, 1.0)
    shares = (logs.episodes.action.bincount() / logs.episodes.n_rows).expand_as(beliefs.practice)
    beliefs = replace(beliefs, situation=beliefs.situation._replace(practice=shares))
    real, imagined = torch.tensor([0.0, 0, 0, 3, 3, 3]), torch.tensor([0.0, 1, -1, 0, 1, -1])
    trust, left = restraint(beliefs, (real + imagined).expand_as(shares), shares, (2, 3))
    assert (trust, left.tolist()) == (1, [False, True])
    assert restraint(beliefs, (imagined - real).expand_as(shares), shares, (2, 3))[0] == 0


def planned(run, tmp_path, section, table):
    """A controller trained in the run's likelihood model, with the logs that it started from."""
    logs, model = read_logs(DataConfig(**CLINIC), frame=table), saved.load_model(run.path / "model")
    train, validation = (Beliefs.of(model, logs.split(n), 1.0) for n in ("train", "validation"))
    fitting = Fitting("controller", section, "", tmp_path)
    fitting.module.prepare(model, train, validation)
    fitting.fit()
    return model, fitting.module, train


@pytest.mark.parametrize("name", ["DoubleDQN", "PolicyGradient", "CQL", "IQL"])
def test_controllers_find_an_optimum_that_needs_memory(clinic_run, tmp_path, name):
    section = {"class_path": name, "trainer": {"max_epochs": 5}}
    model, controller, _ = planned(clinic_run, tmp_path, section, clinic_table())
    assert clinic_value(Policy(model, controller.rule)) > CLINIC_OPTIMUM - 0.02


def test_behaviour_cloning_is_practice_and_a_run_skips_its_fine_tuning(clinic_run, tmp_path):
    folder = shutil.copytree(
        clinic_run.path,
        tmp_path / "run",
        ignore=shutil.ignore_patterns("controller", "finetune", "re*"),
    )
    config = {
        "discount": 1.0,
        "data": CLINIC,
        "controller": {"class_path": "BehaviourCloning", "trainer": {"max_epochs": 2}},
    }
    run = worldmodel.run(config, clinic_table(), out=folder)
    assert (run.stage, run.results["verdict"]) == ("controller", "inconclusive")
    assert clinic_value(run.policy) == pytest.approx(CLINIC_LOGGED, abs=0.03)
    assert run.results["estimates"]["fqe"]["value"] == pytest.approx(CLINIC_LOGGED, abs=0.03)


def test_prioritised_replay_favours_large_errors_without_bias():
    reward = torch.arange(100.0)
    replay = Replay(capacity=2, exponent=1.0)
    replay.add(Transition(*[reward] * 6))
    replay.note_errors(torch.arange(100), reward)
    batch, _, weight = replay.sample(100_000)
    assert batch.reward.mean() == pytest.approx((328_350 + 12.375 * 4950) / 6187.5, abs=0.3)
    assert (weight * batch.reward).mean() == pytest.approx(49.5, abs=0.3)


def test_validation_logs_bring_back_a_clearly_better_checkpoint(clinic_run, tmp_path):
    model, controller, _ = planned(
        clinic_run, tmp_path, {"trainer": {"max_epochs": 2}}, clinic_table()
    )
    good = clinic_value(Policy(model, controller.rule))
    controller.on_validation_end()
    controller.critic.table.data[:, 0] += 1
    assert clinic_value(Policy(model, controller.rule)) < good - 0.15
    controller.choose_checkpoint()
    assert clinic_value(Policy(model, controller.rule)) == good


def test_where_actions_do_nothing_the_controller_stays_with_practice(tmp_path):
    config = {"data": CLINIC | {"reward": None}}
    run = worldmodel.run(config, clinic_table(1500, drugs_work=False), out=tmp_path)
    # By chance the validation logs may lend a little trust.
    assert run.results["test"]["departure"] < 0.05
    assert run.results["verdict"] == "inconclusive"


def test_the_decision_gradient_is_that_of_a_full_backup_on_average():
    logs = messy_logs(horizon=5)
    model = random_model(logs).requires_grad_(False)
    beliefs, controller, stage = (
        Beliefs.of(model, logs.episodes, 0.9),
        DoubleDQN(width=8),
        FineTune(),
    )
    controller.prepare(model, beliefs, beliefs)
    with torch.no_grad():
        for parameter in controller.critic.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    stage.prepare(model, controller, beliefs)
    rows, dynamics, rule = torch.arange(12), model.dynamics, controller.rule
    state, now = take(beliefs.state, rows), take(beliefs.situation, rows)
    q, policy = controller.read(beliefs)
    realised = beliefs.targets(q, policy, trace=0.0)[rows]

    def backups():
        every = [dynamics(state, torch.full((12,), action)) for action in range(6)]
        return torch.stack([stage.backup(p, state.step) for p in every], dim=1)

    def value(shift):
        tilted = rule.tilt(q[rows] + shift, now.practice, SOFTEN).exp()
        logged = beliefs.episodes.action[rows], beliefs.propensity[rows].clamp(min=0.02)
        return (one_step_dr(tilted, q[rows], *logged, realised) - (tilted * q[rows]).sum(-1)).mean()

    stage.objectives(rows.repeat(30_000))[0].backward()
    for weight in (dynamics.tilt, dynamics.action.weight, dynamics.reward.terms.weight):
        direction, ends = weight.grad / weight.grad.norm(), []
        with torch.no_grad():
            start, original = backups(), weight.clone()
            for step in (0.001, -0.001):
                weight.copy_(original + step * direction)
                ends.append(value(backups() - start))
            weight.copy_(original)
        assert weight.grad.norm() == pytest.approx(float(ends[0] - ends[1]) / 0.002, rel=0.05)


def test_the_value_gradient_alone_repairs_a_model_that_is_blind_to_actions(clinic_run, tmp_path):
    """With the likelihood off, only the gradient through the planner can teach what drugs do."""
    logs = read_logs(DataConfig(**CLINIC), frame=clinic_table())
    model = saved.load_model(clinic_run.path / "model")
    model.dynamics.action.weight.zero_()
    model.encoder.action.weight.zero_()
    train, validation = (Beliefs.of(model, logs.split(n), 1.0) for n in ("train", "validation"))
    planner = Fitting("controller", {"trainer": {"max_epochs": 3}}, "", tmp_path)
    planner.module.prepare(model, train, validation)
    planner.fit()
    before, encoder = clinic_value(Policy(model, planner.module.rule)), copy.deepcopy(model.encoder)

    tuner = Fitting("finetune", {"likelihood_weight": 0, "learning_rate": 3e-4}, "", tmp_path)
    tuner.module.prepare(model, planner.module, train)
    tuner.fit()
    assert before < 0.3
    assert clinic_value(Policy(model, planner.module.rule)) > 0.6
    assert model.dynamics.action.weight.any()
    torch.testing.assert_close(model.encoder.state_dict(), encoder.state_dict())


def test_harmful_fine_tuning_is_undone(clinic_run, tmp_path):
    model, controller, train = planned(
        clinic_run, tmp_path, {"trainer": {"max_epochs": 3}}, clinic_table()
    )
    before = copy.deepcopy([model.state_dict(), controller.state_dict()])
    tuner = Fitting("finetune", {"trainer": {"max_epochs": 2}}, "", tmp_path)
    tuner.module.prepare(model, controller, train)
    model.dynamics.reward.span.neg_()
    tuner.fit()
    assert not tuner.module.outcome["kept"]
    torch.testing.assert_close([model.state_dict(), controller.state_dict()], before)


@pytest.mark.parametrize(("effect", "lowest", "highest"), [(0.0, 1600, 1e4), (0.1, 50, 200)])
def test_shrinkage_follows_the_size_of_local_effects(effect, lowest, highest):
    effects = effect * torch.randn(1000)
    pairs = [torch.randint(1000, (100_000,)) for _ in range(2)]
    chosen = choose_pseudo_count(
        *[(effects[pair] + torch.randn(len(pair)), pair) for pair in pairs]
    )
    assert lowest <= chosen <= highest


def test_noisy_states_count_for_less_and_their_luck_does_not_matter():
    logs = messy_logs(n=200)
    model, controller = random_model(logs).requires_grad_(False), DoubleDQN(width=8)
    beliefs = Beliefs.of(model, logs.episodes, 0.9)
    controller.prepare(model, beliefs, beliefs)
    risky = beliefs.state.step == 0
    size = torch.where(risky, 1.0, 0.02)

    def loss(_):
        return controller.critic_loss(size * torch.randn_like(size), beliefs.situation)[0]

    minimise(loss, range(300), controller.noise, 3e-2, 0.0)
    errors = size * torch.randn_like(size)
    _, counted = controller.critic_loss(errors, beliefs.situation)
    _, unit = controller.critic_loss(torch.ones_like(size), beliefs.situation)
    torch.testing.assert_close(counted, errors * unit)
    assert unit[risky].mean() < 0.3 * unit[~risky].mean()
