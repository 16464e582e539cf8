"""From beliefs to a verdict, on processes whose values can be worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from toys import random_model, read

from evaluation.annotations import Notes, as_examples
from evaluation.behaviour import behaviour, calibrate
from evaluation.confounding import overturning_strength
from evaluation.estimators import Trajectories, pdis, wdr
from evaluation.evidence import Evidence
from evaluation.examiner import Fold, _deflated
from evaluation.fqe import FreshValues, fit_q
from evaluation.intervals import Interval
from evaluation.judge import judge
from evaluation.requests import log_need, most_needed
from evaluation.stacking import choices_at_like_rows, stack
from evaluation.targets import fixed
from evaluation.verdict import Findings, decide
from worldmodel.beliefs import Beliefs

TARGET = torch.tensor([0.2, 0.8])


def coin_logs(n=2000, kept=4, **changes):
    """Action 1 pays 1, over a horizon of 4. Practice takes it half the time, so it is worth 2."""
    action = np.random.default_rng(0).integers(2, size=n * kept).astype(float)
    episode, step = np.indices((n, kept)).reshape(2, -1)
    columns = {"id": episode, "t": step, "x": step, "a": action, "r": action, "done": 0 * step}
    columns |= {"p": np.full(n * kept, 0.5)} | {key: f(columns) for key, f in changes.items()}
    logs = read(columns, horizon=4, terminated="done", propensity="p")
    beliefs = Beliefs.of(random_model(logs), logs.episodes, 1.0)
    even = torch.full_like(beliefs.practice, 0.5)
    return replace(beliefs, situation=beliefs.situation._replace(practice=even))


def exact_q(logs, chance):
    return torch.tensor([0.0, 1.0]) + chance * (3 - logs.state.step[:, None])


def evidence_of(logs, **changes):
    policy = TARGET.expand_as(logs.practice)
    known = Evidence(logs, policy, behaviour(logs, (1, 0)), exact_q(logs, 0.8), exact_q(logs, 0.5))
    return replace(known, **changes)


def test_a_real_gain_is_found_even_with_a_wrong_q():
    logs = coin_logs()
    results = judge(evidence_of(logs, q=torch.zeros_like(logs.practice)))
    assert results["verdict"] == "better"
    for figure, truth in [("logged", 2), ("policy", 3.2), ("difference", 1.2)]:
        assert results[figure]["low"] < truth < results[figure]["high"] < truth + 0.15


def test_estimated_propensities_double_the_variance_of_the_difference():
    logs = coin_logs()
    evidence = evidence_of(logs)
    unlogged = replace(logs, episodes=replace(logs.episodes, propensity=None))
    known, estimated = (
        judge(e)["difference"] for e in (evidence, replace(evidence, logs=unlogged))
    )
    ratio = (estimated["high"] - estimated["low"]) / (known["high"] - known["low"])
    assert ratio == pytest.approx(2**0.5, abs=0.01)


def test_a_loss_is_called_worse():
    logs = coin_logs()
    lazy = evidence_of(logs, policy=TARGET.flip(0).expand_as(logs.practice), q=exact_q(logs, 0.2))
    assert judge(lazy)["verdict"] == "worse"


def test_censored_value_is_estimated_and_not_zero():
    evidence = evidence_of(coin_logs(kept=2))
    assert evidence.cut_share == 1
    assert wdr(evidence.trajectories()) == pytest.approx(3.2)
    assert wdr(evidence.trajectories(handed_back=True)) == pytest.approx(1.6 + 1)
    assert judge(evidence)["logged"]["value"] == pytest.approx(2, abs=0.05)


def test_a_gain_that_exists_only_in_the_estimated_remainder_is_not_believed():
    logs = coin_logs(kept=2)
    results = judge(
        evidence_of(logs, policy=logs.practice.lerp(TARGET, 0.01), q=exact_q(logs, 0.8))
    )
    assert results["difference"]["value"] == pytest.approx(0.3, abs=0.05)
    assert results["difference"]["low"] < 0
    assert results["verdict"] == "inconclusive"
    assert "logs are cut" in results["reasons"][-1]


def test_values_that_no_episode_follows_cannot_make_a_verdict():
    """Every logged episode leaves the policy at its third step, where Q promises a great deal."""
    logs = coin_logs(a=lambda c: np.where(c["t"] == 2, 0.0, c["a"]))
    third = (logs.state.step == 2)[:, None]
    strays = torch.where(torch.arange(len(third)) == 2, 1e-6, 1e-20)[:, None]
    policy = torch.where(third, torch.cat([strays, 1 - strays], 1), logs.practice)
    promise = exact_q(logs, 0.5) + third * torch.tensor([0, 4.0])
    results = judge(evidence_of(logs, policy=policy, q=promise))
    assert results["test"]["steps_followed"] == 2
    assert results["policy"]["value"] > 5
    assert results["policy"]["low"] == pytest.approx(2)
    assert results["verdict"] == "inconclusive"


def test_a_missing_action_cuts_the_episode_there():
    logs = coin_logs(a=lambda c: np.where((c["t"] == c["id"] % 8), np.nan, c["a"]))
    evidence = evidence_of(logs)
    assert evidence.cut_share == 0.5
    assert wdr(evidence.trajectories()) == pytest.approx(3.2)
    assert pdis(evidence.trajectories()) == pytest.approx(3.2, abs=0.15)


def test_mostly_missing_rewards_rule_out_a_verdict():
    logs = coin_logs(r=lambda c: np.where(c["id"] % 2, np.nan, c["r"] + 5))
    assert logs.reward.min() >= 5
    results = judge(evidence_of(logs))
    assert results["test"]["imputed_share"] == pytest.approx(0.5)
    assert any("Missing rewards" in reason for reason in results["reasons"])


def test_actions_that_practice_never_takes_rule_out_a_verdict():
    logs = coin_logs()
    timid = torch.tensor([1 - 1e-5, 1e-5]).double().expand(logs.episodes.n_rows, 2)
    results = judge(evidence_of(logs, behaviour=timid))
    assert results["test"]["unsupported_actions"] == pytest.approx(3.2, abs=0.01)
    assert (results["verdict"], results["policy"]["low"]) == ("inconclusive", None)
    assert {estimate["low"] for estimate in results["estimates"].values()} == {None}


def exact_notes(logs, chance=0.8):
    notes = exact_q(logs, chance)[: logs.episodes.n_rows]
    return notes.scatter(1, logs.episodes.action[:, None], torch.nan)


@pytest.mark.parametrize(("share", "tolerance"), [(1.0, 1e-6), (0.3, 0.1)])
@pytest.mark.parametrize("follow_logged", [True, False])
def test_annotations_feed_c_pdis(share, tolerance, follow_logged):
    logs = coin_logs()
    plain, values = (
        judge(evidence_of(logs))["estimates"],
        exact_notes(logs, 0.5 if follow_logged else 0.8),
    )
    values[torch.rand(len(values)) >= share] = torch.nan
    found = judge(evidence_of(logs), Notes(values, follow_logged))["estimates"]
    assert found["c_pdis"]["value"] == pytest.approx(3.2, abs=tolerance)
    assert found["c_pdis"]["ess"] > plain["c_pdis"]["ess"]
    assert plain["c_pdis"]["value"] == pytest.approx(plain["pdis"]["value"])


def test_c_pdis_stays_unbiased_when_only_some_states_are_annotated():
    """High x pays 5 more a step, and only steps with high x are annotated."""
    x = np.random.default_rng(1).normal(size=16_000)
    logs = coin_logs(4000, x=lambda _: x, r=lambda c: c["a"] + 5 * (x > 0))
    high, left = torch.tensor(x > 0)[:, None], 3 - logs.episodes.step[:, None]
    values = (exact_notes(logs) + 5 + 2.5 * left).masked_fill(~high, torch.nan)
    found = judge(evidence_of(logs), Notes(values, follow_logged=False))["estimates"]["c_pdis"]
    assert found["low"] < 3.2 + 10 < found["high"] < found["low"] + 1.2


def test_c_pdis_has_no_interval_when_its_weights_do_not_average_one():
    logs = coin_logs()
    values = exact_notes(logs).masked_fill(torch.rand(8000, 1) > 0.05, torch.nan)
    wrong = evidence_of(logs, behaviour=torch.tensor([0.3, 0.7]).double().expand(8000, 2))
    assert judge(wrong, Notes(values, follow_logged=False))["estimates"]["c_pdis"]["low"] is None


def requested(evidence, exact, count):
    need = log_need(evidence.logs, evidence.policy, evidence.behaviour)
    chosen = most_needed(evidence.logs, need, None, count)
    return torch.full_like(exact, torch.nan).index_put(chosen, exact[chosen])


def test_trusted_requests_narrow_the_verdict_more_than_random_ones():
    """With 12 actions, the policy favours one that practice takes as seldom as the others."""
    rng = np.random.default_rng(2)
    action = rng.integers(12, size=8000).astype(float)
    logs = coin_logs(
        a=lambda _: action, r=lambda _: 1.0 * (action == 3), p=lambda _: 0 * action + 1 / 12
    )
    logs = replace(
        logs, situation=logs.situation._replace(practice=torch.full((10_000, 12), 1 / 12))
    )
    policy, zero = logs.practice.lerp(torch.eye(12)[3], 5 / 11), torch.zeros(10_000, 12)
    evidence = Evidence(logs, policy, behaviour(logs, (1, 0)), zero, zero)
    exact = (torch.eye(12)[3] + 0.5 * (3 - logs.episodes.step[:, None])).scatter(
        1, logs.episodes.action[:, None], torch.nan
    )
    at_random = exact.masked_fill(torch.rand_like(exact) > 2400 / 88_000, torch.nan)
    widths = []
    for values in (requested(evidence, exact, 2400), at_random):
        found = judge(evidence, Notes(values, follow_logged=False, trusted=True))["policy"]
        assert found["estimator"] == "c_pdis"
        assert found["low"] < 2 < found["high"]
        widths.append(found["high"] - found["low"])
    assert widths[0] < 0.7 * widths[1]


def test_biased_annotations_reach_the_verdict_only_if_trusted():
    logs = coin_logs()
    lazy = evidence_of(logs, policy=TARGET.flip(0).expand_as(logs.practice), q=exact_q(logs, 0.2))
    notes = Notes(exact_notes(logs, 0.2) + 2, follow_logged=False)
    assert judge(lazy, notes)["verdict"] == "worse"
    assert judge(lazy, replace(notes, trusted=True))["policy"]["value"] > 2


def test_a_request_does_not_depend_on_the_logged_action_or_its_propensity():
    logs = coin_logs(n=50, p=lambda c: 0.2 + 0.6 * c["a"])
    need = log_need(logs, TARGET.expand_as(logs.practice), behaviour(logs, (1, 0)))
    assert need[logs.episodes.first_rows].std(0).max() < 1e-3


def test_imputation_completes_annotations_from_like_steps():
    logs = coin_logs()
    values = exact_notes(logs)
    values[torch.rand(len(values)) >= 0.1] = torch.nan
    found = judge(evidence_of(logs), Notes(values, follow_logged=False, impute=True))
    assert found["estimates"]["c_pdis"]["value"] == pytest.approx(3.2, abs=1e-6)


def test_an_annotators_bias_is_kept_out_of_the_fitted_values():
    logs = coin_logs()
    q, notes = exact_q(logs, 0.8), Notes(exact_notes(logs) + 2, follow_logged=False)
    examples = as_examples(notes, logs, TARGET.expand_as(q), q, q)
    torch.testing.assert_close(examples.target[:, 0], q[examples.row, examples.action])


def test_requests_go_where_a_certain_policy_first_leaves_the_logs():
    logs = coin_logs(n=50)
    policy, action = torch.tensor([0.0, 1.0]).expand_as(logs.practice), logs.episodes.action
    need = log_need(logs, policy, behaviour(logs, (1, 0)))
    row, asked = most_needed(logs, need, None, count=1000)
    first_to_leave = (action.view(50, 4) == 0) & ((action.view(50, 4) == 0).cumsum(1) == 1)
    assert sorted(row.tolist()) == first_to_leave.flatten().nonzero()[:, 0].tolist()
    assert asked.unique().tolist() == [1]
    assert logs.episodes.step[row].diff().max() == 0  # The heaviest weights come first.


def test_wrong_propensities_rule_out_a_verdict():
    logs = coin_logs()
    wrong = torch.tensor([0.7, 0.3]).double().expand(logs.episodes.n_rows, 2)
    assert any("cannot be right" in r for r in judge(evidence_of(logs, behaviour=wrong))["reasons"])


@pytest.mark.parametrize("source", ["like rows", "policy"])
def test_stacking_finds_propensities_that_the_model_missed(source):
    rng = np.random.default_rng(1)
    state = rng.integers(4, size=8000)
    chance = np.array([0.1, 0.3, 0.6, 0.9])[state]
    episodes = coin_logs(a=lambda _: 1.0 * (rng.random(8000) < chance)).episodes
    truth, even = torch.tensor(np.stack([1 - chance, chance], 1)), torch.full((8000, 2), 0.5)
    known = torch.tensor(state * (source == "like rows")).float()[:, None]
    policy = (3 * truth).softmax(-1).float() if source == "policy" else even
    found = stack(episodes, even.double(), choices_at_like_rows(episodes, known, 2), policy)
    assert (found - truth).abs().mean() < 0.025


def test_confounding_strength_by_hand():
    """At odds ratio 2, weights of 3/4 and 3/2 on surprises of 1 and -1 lower their mean by 3/8."""
    reward, zeros = torch.tensor([[1.0], [-1.0]]), torch.zeros(2, 1)
    x = Trajectories(zeros, reward, zeros, zeros, 1.0)
    assert overturning_strength(x, zeros + 0.5, 3 / 8) == pytest.approx(2)
    assert overturning_strength(x, zeros + 1, 3 / 8) is None


def test_fqe_learns_several_policies_values_at_once():
    logs = coin_logs()
    policies = [TARGET.expand_as(logs.practice), logs.practice]
    q = logs.apply(fit_q(FreshValues(logs, 2), logs, policies))
    error = q - torch.stack([exact_q(logs, 0.8), exact_q(logs, 0.5)], dim=1)
    assert error[: logs.episodes.n_rows].abs().mean() < 0.03


@pytest.mark.parametrize("flattery", [1, 3])
def test_validation_logs_deflate_values_that_flatter_the_policy(flattery):
    logs = coin_logs()

    def values(at, chance):
        return (torch.tensor([0.0, 1.0]) + chance * (3 - logs.state.step[at.cell, None]))[:, None]

    def flattering(at):
        usual = values(at, 0.5).mean(-1, keepdim=True)
        return usual + flattery * (values(at, 0.8) - usual)

    points = torch.arange(len(logs.practice))
    logs = replace(logs, situation=logs.situation._replace(cell=points))
    fold = Fold(logs, logs, logs, None, lambda at: values(at, 0.5))
    deflated = logs.apply(_deflated(fold, fixed(TARGET), flattering))[:, 0]
    torch.testing.assert_close(deflated, exact_q(logs, 0.8), atol=0.03, rtol=0)


def test_calibration_softens_an_overconfident_copy_of_practice():
    logs = coin_logs(a=lambda c: (c["id"] % 5 > 0).astype(float))
    too_sure = (2 * TARGET.log()).softmax(0).expand_as(logs.practice)
    logs = replace(logs, situation=logs.situation._replace(practice=too_sure))
    logs = replace(logs, episodes=replace(logs.episodes, propensity=None))
    assert behaviour(logs, calibrate(logs))[0].tolist() == pytest.approx([0.2, 0.8], abs=0.02)


GAIN = Interval(0.3, 0.1, 0.5)
SOUND = Findings(Interval(0.5, 0.3, 0.7), GAIN, GAIN, {"wis": GAIN}, 500, 200, 0, 0, (-1, 1), 0.2)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"groups": 20}, "too small"),
        ({"ess": 29.6}, "on 29 effective episodes"),
        (dict.fromkeys(["difference", "trusting"], Interval(0.3, -0.1, 0.7)), "does not exclude"),
        ({"difference": Interval(0.3, -0.1, 0.7)}, "depends on estimates"),
        (
            dict.fromkeys(["difference", "trusting", "policy"], Interval(None)),
            "no interval",
        ),
        ({"policy": Interval(1.4, 1.2, 1.6)}, "outside the range"),
        ({"rivals": {"wis": Interval(-0.3, -0.5, -0.1)}}, "disagree"),
        ({"drift": 0.5}, "cannot be right"),
        ({"departure": 0}, "stays with logged practice"),
    ],
)
def test_each_doubt_alone_makes_the_verdict_inconclusive(changes, reason):
    assert decide(SOUND)[0] == "better"
    verdict, (given,) = decide(replace(SOUND, **changes))
    assert verdict == "inconclusive"
    assert reason in given
