import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from toys import (
    CLINIC,
    CLINIC_LOGGED,
    CLINIC_OPTIMUM,
    clinic_table,
    clinic_value,
    messy_logs,
    practised,
    random_model,
    read,
)

import worldmodel
from controllers import DoubleDQN
from controllers.imagination import twice
from controllers.planning import MOST_CONTRAST
from controllers.replay import Replay
from controllers.transition import Transition
from controllers.validation import restraint
from worldmodel import saved
from worldmodel.beliefs import Beliefs
from worldmodel.logs.config import DataConfig
from worldmodel.logs.reading import read_logs
from worldmodel.networks import ActionValues, Situation
from worldmodel.pipeline.fitting import Fitting
from worldmodel.policy import Policy
from worldmodel.rule import Rule
from worldmodel.training import minimise
from worldmodel.tuples import take

PRACTICE = torch.tensor([[0.7, 0.2999, 0.0001]])


def test_the_rule_departs_from_practice_only_for_a_supported_gain():
    rule = Rule(ActionValues(1, 1, 3, 4), (3,), temperature=0.01, rare=0.003)

    def policy(*q):
        return rule.tilt(torch.tensor([q]), practised(PRACTICE)).exp()[0]

    torch.testing.assert_close(policy(5.0, 5.0, 5.0), PRACTICE[0])
    odds, toll = policy(0.0, 0.03, 0.0), 0.5 * (1 / 0.2999 - 1)
    assert odds[1] / odds[0] == pytest.approx(torch.e ** (3 - toll) * 0.2999 / 0.7, rel=1e-3)
    assert policy(0.0, 0.0, 1.0)[2] < 0.001
    rule.trust.zero_()
    torch.testing.assert_close(policy(0.0, 9.0, 0.0), PRACTICE[0])


def test_a_column_left_to_practice_keeps_its_logged_odds():
    rule = Rule(ActionValues(1, 1, 4, 4), (2, 2), temperature=0.001)
    rule.left[1] = True
    policy = rule.tilt(
        torch.tensor([[0.0, 0.2, 1.0, 1.5]]), practised(torch.tensor([[0.1, 0.4, 0.3, 0.2]]))
    )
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


@pytest.mark.parametrize(
    "name", [pytest.param("PolicyGradient", marks=pytest.mark.slow), "CQL", "IQL"]
)
def test_controllers_find_an_optimum_that_needs_memory(clinic_run, tmp_path, name):
    section = {"class_path": name, "trainer": {"max_epochs": 5}}
    model, controller, _ = planned(clinic_run, tmp_path, section, clinic_table())
    assert clinic_value(Policy(model, controller.rule)) > CLINIC_OPTIMUM - 0.02


@pytest.mark.usefixtures("undrawn")
@pytest.mark.usefixtures("hasty")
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
    replay.add(Transition(*[twice(reward)] * 6))
    replay.note_errors(torch.arange(100), reward)
    batch, _, weight = replay.sample(100_000)
    assert batch.reward.mean() == pytest.approx((328_350 + 12.375 * 4950) / 6187.5, abs=0.3)
    assert (twice(weight) * batch.reward).mean() == pytest.approx(49.5, abs=0.3)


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


@pytest.mark.usefixtures("undrawn")
def test_where_actions_do_nothing_the_controller_stays_with_practice(tmp_path):
    shorter = {stage: {"trainer": {"max_epochs": 5}} for stage in ("model", "controller")}
    config = {
        "data": CLINIC | {"reward": None},
        "finetune": {"trainer": {"max_epochs": 2}},
    } | shorter
    run = worldmodel.run(config, clinic_table(1500, drugs_work=False), out=tmp_path)
    # By chance the validation logs may lend a little trust.
    assert run.results["test"]["departure"] < 0.05
    assert run.results["verdict"] == "inconclusive"


@pytest.fixture
def untrained():
    logs = messy_logs(n=200)
    model, controller = random_model(logs).requires_grad_(False), DoubleDQN(width=8)
    beliefs = Beliefs.of(model, logs.episodes, 0.9)
    controller.prepare(model, beliefs, beliefs)
    return controller


def test_twins_share_their_luck_and_each_acts_by_its_own_chances(untrained):
    imagination = untrained.imagination
    step = imagination.step(torch.zeros(512, dtype=torch.long))
    torch.testing.assert_close(step.next.belief[0::2], step.next.belief[1::2])
    assert not torch.allclose(step.next.belief[0], step.next.belief[2])
    chances = torch.tensor([[0.2, 0.8], [0.6, 0.4]]).repeat(256, 1)
    chosen = torch.stack([imagination.choose(chances) for _ in range(100)]).view(-1, 2)
    assert chosen.float().mean(0).tolist() == pytest.approx([0.8, 0.4], abs=0.01)


def test_noisy_states_and_shared_errors_count_for_less(untrained):
    logs = untrained.validation
    at = take(logs.situation, twice(torch.arange(logs.episodes.n_rows)))
    risky = logs.episodes.step == 0
    size = torch.where(risky, 1.0, 0.02)

    def loss(_):
        shared, own = twice(size * torch.randn_like(size)), torch.randn(2 * len(size))
        return untrained.critic_loss(shared + 0.3 * twice(size) * own, at)[0]

    minimise(loss, range(300), untrained.noise, 3e-2, 0.0)
    variances, counted = untrained.variances, []
    for errors in (torch.ones(2 * len(size)), torch.tensor([1.0, -1]).repeat(len(size))):
        untrained.variances = variances
        counted.append(untrained.critic_loss(errors, at)[1])
    alike, opposed = counted
    assert alike.tolist() == pytest.approx([1] * len(size))
    assert opposed[risky].mean() < 0.3 * opposed[~risky].mean()
    # Shared errors are then mostly the risky states', and far larger than weighted differences.
    assert opposed.square().mean() == pytest.approx(MOST_CONTRAST, rel=0.01)

    untrained.imagination.discrete = True
    for _ in range(200):
        loss(None)
    # A pair's mean has the variance 1 + 0.045, and half its difference 0.045.
    assert untrained.variances[0] / untrained.variances[1] == pytest.approx(23.2, rel=0.15)


def test_a_sure_effect_in_quiet_states_is_trusted_among_noisy_ones():
    rng, risky = np.random.default_rng(0), np.arange(2000) % 2
    action = rng.integers(2, size=2000)
    reward = 0.02 * action + rng.normal(0, np.where(risky, 3, 0.02))
    logs = read({"id": range(2000), "t": [0] * 2000, "x": risky, "a": action, "r": reward})
    beliefs = Beliefs.of(random_model(logs), logs.episodes, 1.0)
    even, belief = torch.full_like(beliefs.practice, 0.5), beliefs.state.known.repeat(1, 20) * 2
    beliefs = replace(beliefs, situation=Situation.unguarded(belief, beliefs.situation.cell, even))
    assert restraint(beliefs, torch.tensor([0, 0.02]).expand_as(even), even, (2,))[0] == 1
    assert restraint(beliefs, torch.tensor([0.02, 0]).expand_as(even), even, (2,))[0] == 0
