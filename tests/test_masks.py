import numpy as np
import pytest
import torch
from toys import random_model, read

from controllers import CQL, IQL, BehaviourCloning, DoubleDQN, PolicyGradient
from evaluation.behaviour import behaviour
from evaluation.stacking import stack
from worldmodel import InputError
from worldmodel.beliefs import Beliefs
from worldmodel.logs.config import DataConfig
from worldmodel.logs.given import from_function

COLUMNS = {
    "id": [1, 1, 1, 2, 2, 2],
    "t": [0, 1, 2] * 2,
    "x": [1, 2, 3, 4, 5, 6],
    "a": [0, 1, 0, 1, 0, 1],
    "free": ["no", "yes", "no", "yes", "yes", "TRUE"],
    "r": [0, 1, 0, 1, 0, 1],
}
ALLOWED = {"allowed": {"a": [None, "free"]}}


@pytest.mark.parametrize(
    ("timing", "free"), [("observe_then_act", [0, 1, 0, 1, 1, 1]), ("same_window", [1, 0, 1, 1])]
)
def test_a_mask_belongs_to_the_row_of_its_action(timing, free):
    logs = read(COLUMNS, timing=timing, **ALLOWED | {"reward": "2 * free"})
    assert logs.schema.open_actions(logs.episodes.obs).tolist() == [[True, f == 1] for f in free]
    assert logs.episodes.reward[:, 0].tolist() == [2 * f for f in free]


@pytest.mark.parametrize(
    ("changes", "allowed", "message"),
    [
        ({"a": [1] * 5 + [0]}, [None, "free"], "row 1.*forbids the logged choice"),
        ({"free": [0, 1, None, 1, 1, 1]}, [None, "free"], "row 3.*true or false"),
        ({}, ["free"], "1 entries for 'a', which has 2 choices: 0, 1"),
        ({}, ["free", "free"], "row 1.*leaves no choice"),
    ],
)
def test_broken_masks_are_refused(changes, allowed, message):
    with pytest.raises(InputError, match=message):
        read(COLUMNS | changes, allowed={"a": allowed})


def test_a_given_policy_may_not_take_a_forbidden_action():
    logs = read(COLUMNS, **ALLOWED)
    config = DataConfig.model_construct(episode="id")
    with pytest.raises(InputError, match=r"row 0: 0\.5 .* forbids"):
        from_function(logs, config, lambda _: np.full((6, 2), 0.5))


@pytest.mark.parametrize("kind", [DoubleDQN, PolicyGradient, CQL, IQL, BehaviourCloning])
def test_no_controller_gives_a_forbidden_action_any_chance(kind):
    logs = read(COLUMNS, **ALLOWED)
    model = random_model(logs).requires_grad_(False)
    beliefs, controller = Beliefs.of(model, logs.episodes, 0.9), kind(width=4)
    controller.prepare(model, beliefs, beliefs)
    controller.rule.values.table.data[:, 1] = 1e6
    loss, _ = controller.loss()
    loss.backward()
    assert all(p.grad.isfinite().all() for p in controller.parameters() if p.grad is not None)
    assert (controller.read(beliefs)[1][:6, 1] > 0).tolist() == [
        False,
        True,
        False,
        True,
        True,
        True,
    ]
    if imagination := getattr(controller, "imagination", None):
        chances = controller.exploring(
            controller.rule(imagination.situation), imagination.situation
        )
        assert torch.equal(chances > 0, model.allowed(imagination.state))


def test_estimated_propensities_leave_forbidden_actions_at_zero():
    logs = read(COLUMNS, **ALLOWED)
    beliefs = Beliefs.of(random_model(logs), logs.episodes, 1.0)
    calibrated = behaviour(beliefs, (0.5, 0.1))
    stacked = stack(logs.episodes, calibrated, torch.ones(6, 2), calibrated.float())
    for chances in (calibrated, stacked):
        assert chances[[0, 2]].tolist() == [[1, 0], [1, 0]]
