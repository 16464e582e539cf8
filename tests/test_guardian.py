import math

import numpy as np
import pytest
import torch
from toys import practised, random_model, read

from worldmodel import saved, storage
from worldmodel.guardian import Guard, Guardian
from worldmodel.networks import ActionValues, pick
from worldmodel.policy import Policy
from worldmodel.rule import Rule
from worldmodel.safety import GuardConfig
from worldmodel.support import Density, Neighbours, Polynomial

KINDS = ["density", "neighbours", "polynomial"]
LINE, TAKEN = torch.tensor([[0.0], [0], [1], [3], [7]]), torch.tensor([0, 0, 0, 1, 1])


def test_the_density_is_the_mean_kernel_of_the_steps_with_that_action():
    score = Density.fit(LINE, TAKEN, 3, bandwidth=2.0)(torch.tensor([[1.0]])).exp()
    kernel = [math.exp(-(d**2) / 8) for d in (1, 1, 0, 2, 6)]
    assert score[0].tolist() == pytest.approx([sum(kernel[:3]) / 5, sum(kernel[3:]) / 5, 0])


def test_the_neighbour_score_is_the_distance_to_the_kth_step_with_that_action():
    score = Neighbours.fit(LINE, TAKEN, 3, k=2)(torch.tensor([[0.0], [3.0]]))
    assert score.tolist() == [[0, -7, -math.inf], [-3, -4, -math.inf]]


def test_the_polynomial_set_of_degree_one_is_the_smallest_ellipse():
    """That of a rectangle passes through its corners, with axes root 2 times its half sides."""
    corners = torch.tensor([[2.0, 1], [2, -1], [-2, 1], [-2, -1]])
    points = torch.cat([corners, torch.rand(200, 2) - 0.8])
    score = Polynomial.fit(points, torch.zeros(204, dtype=torch.long), 1, degree=1, left_out=0)
    on_it = torch.cat([corners, torch.tensor([[8**0.5, 0], [0, -(2**0.5)]])])
    assert score(on_it)[:, 0].tolist() == pytest.approx([0] * 6, abs=1e-3)
    assert score(torch.zeros(1, 2)).item() == pytest.approx(math.log(3), abs=1e-3)


def ring(n=12_000):
    """Two rows an episode, near a circle. Action 2 is taken only on its right."""
    rng = np.random.default_rng(0)
    angle, radius = rng.uniform(0, 2 * np.pi, 2 * n), rng.normal(10, 0.5, 2 * n)
    x, y = radius * np.cos(angle), radius * np.sin(angle)
    columns = {"id": np.arange(2 * n) // 2, "t": np.arange(2 * n) % 2, "x": x, "y": y, "r": x}
    columns |= {"a": rng.integers(2 + (x > 0)), "grade": rng.integers(2, size=2 * n)}
    return read(columns, observations=["x", "y", "grade"], horizon=2)


@pytest.fixture(scope="module")
def logs():
    return ring()


def fitted(logs, **keys):
    config = GuardConfig(**{"false_alarms": 0.02} | keys)
    return Guardian.fit(config, logs.schema, logs.split("train"), logs.split("validation"))


def guarded(logs, **keys):
    """A policy that much prefers action 2, and then action 1."""
    model = random_model(logs)
    model.guard = Guard(logs.rulebook, fitted(logs, **keys))
    values = ActionValues(model.encoder.belief_size, 5, 3, 4)
    values.table.data[:] = torch.tensor([0.0, 100, 200])
    return Policy(model, Rule(values, (3,)))


@pytest.mark.parametrize("kind", KINDS)
def test_act_keeps_to_support_and_the_false_alarm_rate_holds(logs, kind, tmp_path):
    policy, test = guarded(logs, kind=kind), logs.split("test")
    guardian, known = policy.model.guard.guardian, policy.model.encoder(test).known
    # 2,400 steps set the threshold and 4,800 test it, which leaves a standard error of 0.0035.
    assert (~pick(guardian(known), test.action)).float().mean() == pytest.approx(0.02, abs=0.011)

    seen = {"x": [10, -10, 0, 40, 10, None], "y": [0] * 6, "grade": [0, 1, 0, 1, 7, 0]}
    advice, state = policy.act(seen, policy.start(6))
    assert state.supported.tolist() == [True, True, False, False, False, False]
    assert advice["a"][:2].tolist() == [2, 1]
    with torch.no_grad():
        practice = policy.model.situation(state.history).practice
    torch.testing.assert_close(state.probabilities[2:], practice[2:])
    assert state.keep([1, 2]).supported.tolist() == [True, False]

    storage.save_guard(tmp_path, policy.model.guard, {})
    storage.write_weights(tmp_path / "rule.safetensors", policy.rule)
    assert torch.equal(saved.load_guard(tmp_path, logs.schema).guardian(known), guardian(known))


def test_few_held_out_steps_raise_the_stated_rate_and_do_not_switch_the_guard_off():
    logs = ring(100)
    guardian = fitted(logs, false_alarms=0.001)
    assert guardian.rate == pytest.approx(1 / 21)
    assert not guardian(torch.tensor([[6.0, 6, 1, 0]])).any()


def test_steps_that_repeat_within_a_group_count_as_one_for_the_stated_rate():
    x = np.random.default_rng(0).normal(size=400).repeat(10)
    rows = np.arange(4000)
    logs = read({"id": rows // 10, "t": rows % 10, "x": x, "a": 0 * rows, "r": x}, horizon=10)
    assert fitted(logs, false_alarms=0.001).rate == pytest.approx(1 / 41)


def test_a_rule_that_trusts_nothing_is_practice_even_outside_support():
    at = practised(torch.tensor([[0.5, 0.3, 0.2]]))
    at = at._replace(supported=torch.tensor([[False, True, True]]))
    rule = Rule(ActionValues(1, 1, 3, 4), (3,))
    assert rule(at)[0].tolist() == pytest.approx([0, 0.6, 0.4])
    rule.trust.zero_()
    assert rule(at)[0].tolist() == pytest.approx([0.5, 0.3, 0.2])
