import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import eager, messy_logs, read

from controllers import CPO, CQL, IQL, BehaviourCloning, DoubleDQN, PolicyGradient
from worldmodel import InputError
from worldmodel.beliefs import Beliefs
from worldmodel.env import SimulatorVectorEnv
from worldmodel.logs.config import DataConfig
from worldmodel.logs.given import from_function
from worldmodel.logs.summary import summarise
from worldmodel.networks import pick
from worldmodel.safety import HardRule

SLOW = HardRule(action="a", max_change=0.1).condition
RULES = {"slow": SLOW, "wet": "X >= 92.1 and a > 0.2 and previous_a < 0.35"}


def dosed(rules=RULES, **keys):
    rng = np.random.default_rng(0)
    x = np.where(rng.random(300) < 0.3, np.nan, rng.normal(92, 0.3, 300).round(1))
    columns = {"id": np.arange(300) // 5, "t": np.arange(300) % 5, "x": x, "r": rng.random(300)}
    return read(columns | {"a": rng.choice([0.2, 0.3, 0.4], 300)}, rules=rules, horizon=5, **keys)


@pytest.fixture(scope="module")
def policy():
    torch.manual_seed(0)
    return eager(dosed())


@pytest.mark.parametrize(
    ("x", "taken", "advice"),
    [
        (92.0999999, 0.3, 0.4),
        (92.1, 0.3, 0.2),
        (1e9, 0.3, 0.2),
        (90, 0.2, 0.3),
        (None, 0.3, 0.2),
        (95, 0.4, 0.4),
        (90, None, 0.4),
    ],
)
def test_rules_read_raw_values_and_forbid_what_they_cannot_tell(policy, x, taken, advice):
    assert policy.act({"x": [x]}, policy.start(1), taken={"a": [taken]})[0]["a"] == advice


@given(st.lists(st.none() | st.floats(91, 93), min_size=2, max_size=8), st.integers(0, 99))
def test_no_advice_breaks_a_rule_even_past_the_horizon(policy, readings, seed):
    state, latest, previous = policy.start(1, seed), None, None
    for x in readings:
        advice, state = policy.act({"x": [x]}, state)
        dose, latest = advice["a"][0], latest if x is None else x
        if previous is not None:
            assert abs(dose - previous) < 0.1001
            assert dose == 0.2 or previous == 0.4 or (latest is not None and latest < 92.1)
        previous = dose


def test_a_change_is_measured_from_the_dose_that_was_really_given():
    policy = eager(dosed({"slow": SLOW}, actions={"a": {"edges": [0.25, 0.35]}}))
    advice, _ = policy.act({"x": [90, 90]}, policy.start(2), taken={"a": [0.26, 0.34]})
    assert advice["a"].tolist() == [0.3, 0.4]
    with pytest.raises(InputError, match="position 1, every action breaks one of the rules slow"):
        policy.act({"x": [90, 90]}, policy.start(2), taken={"a": [0.3, 2.0]})


def test_logged_imagined_and_deployed_histories_get_the_same_actions(policy):
    logs = dosed()
    beliefs = Beliefs.of(policy.model, logs.episodes, 1.0)
    assert torch.equal(policy.model.lawful(beliefs.state)[:300], logs.episodes.lawful)
    state, taken = policy.start(60), None
    for step in range(5):
        _, state = policy.act({"x": logs.columns["x"][step::5]}, state, taken)
        taken = logs.schema.decode_actions(logs.episodes.action[step::5])
        torch.testing.assert_close(state.probabilities, beliefs.apply(policy.rule)[step:300:5])
    # Practice keeps its own chances, or the importance ratios would be wrong.
    assert (beliefs.practice > 0).all()
    against = (~pick(logs.episodes.lawful, logs.episodes.action)).sum()
    assert against > 50
    assert f"that the rules would forbid: {against}" in summarise(logs)


@pytest.mark.parametrize("kind", [DoubleDQN, PolicyGradient, CPO, CQL, IQL, BehaviourCloning])
def test_no_controller_imagines_or_gives_any_chance_to_a_forbidden_action(kind):
    logs = messy_logs(rules={"r": "a = 'ON' and (mode = 'auto' or dose > 0)"})
    model = eager(logs).model
    beliefs, controller = Beliefs.of(model, logs.episodes, 0.9), kind(width=4)
    controller.prepare(model, beliefs, beliefs)
    controller.rule.values.table.data[:, 3:] = 1e6
    controller.loss()[0].backward()
    assert all(p.grad.isfinite().all() for p in controller.parameters() if p.grad is not None)
    is_manual = model.encoder.latest(beliefs.state)[:, 3] == 1
    chances = controller.read(beliefs)[1]
    assert not chances[:, 4:].any()
    assert torch.equal(chances[:, 3] > 0, is_manual)
    step = controller.latest_imagined()
    assert step.action.max() == 3
    assert pick(step.now.lawful, step.action).all()


def test_the_environment_replaces_a_forbidden_action():
    model = eager(logs := dosed({"slow": SLOW})).model
    model.starts.adapt(logs.episodes)
    envs = SimulatorVectorEnv(model, 50)
    envs.reset(seed=0)
    envs.step(np.zeros(50, dtype=int))
    assert envs.action_masks().tolist() == [[True, True, False]] * 50
    assert set(envs.step(np.full(50, 2))[4]["taken"]) == {0, 1}


def test_a_given_policy_may_not_break_a_rule():
    with pytest.raises(InputError, match="that the rules forbid"):
        from_function(
            dosed(), DataConfig.model_construct(episode="id"), lambda _: np.full((300, 3), 1 / 3)
        )
