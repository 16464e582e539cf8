"""Gradients through the planner, against finite differences of a solved tabular process."""

import pytest
import torch
from torch import nn

from controllers.transition import Transition
from controllers.tuning import conditions, gradients
from worldmodel.networks import Situation
from worldmodel.rule import Rule

S, A, DISCOUNT, TEMPERATURE = 4, 3, 0.7, 0.5


@pytest.fixture(autouse=True)
def _doubles():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Table(nn.Module):
    scale = 2.0

    def __init__(self, q):
        super().__init__()
        self.q = nn.Parameter(q.detach().clone())

    def forward(self, at):
        return self.q.index_select(0, at.cell)


def at(states):
    return Situation.unguarded(
        torch.zeros(len(states), 1), states, torch.full((len(states), A), 1 / A)
    )


def backup(model, value):
    """The model [S, A, 1 + S] holds each reward, then the logits of the next state."""
    return model[..., 0] + DISCOUNT * model[..., 1:].softmax(-1) @ value


def solve(model, value_of):
    q = torch.zeros(S, A)
    for _ in range(100):
        q = backup(model, value_of(q))
    return q


def rule_value(q):
    return (RULE.tilt(q, at(torch.arange(S))).exp() * q).sum(-1)


def soft_value(q):
    return TEMPERATURE * (q / TEMPERATURE).logsumexp(-1)


RULE = Rule(Table(torch.zeros(S, A)), (A,), TEMPERATURE)


def bellman(model, q):
    """Every state, action and next state once, with the transition's chance in its carry."""
    state, action, after = torch.cartesian_prod(*map(torch.arange, (S, A, S))).T
    carry = DISCOUNT * S * model[..., 1:].softmax(-1)[state, action, after]
    steps = Transition(at(state), action, model[state, action, 0], carry, at(after), carry < 0)
    return conditions.bellman(Table(q), RULE, steps)


def policy_gradient(model, q):
    """Every state and action once, with its exact advantage under the planned policy."""
    policy = (q / TEMPERATURE).softmax(-1)
    values = solve(model, lambda own: (policy * (own - TEMPERATURE * policy.log())).sum(-1))
    state, action = torch.cartesian_prod(torch.arange(S), torch.arange(A)).T
    advantage = (values - values.mean(-1, keepdim=True)).flatten()
    choices = conditions.Choice(at(state), action, at(state).practice, advantage)
    return conditions.policy_gradient(Table(q), choices)


PLANNERS = {"bellman": (bellman, rule_value), "policy_gradient": (policy_gradient, soft_value)}


def outcome(weights):
    worth = torch.arange(S * A).view(S, A).cos()
    return ((weights["q"] / TEMPERATURE).softmax(-1) * worth).sum()


def differences(function, model):
    steps = 1e-5 * torch.eye(model.numel()).view(-1, *model.shape)
    slopes = [(function(model + step) - function(model - step)).detach() / 2e-5 for step in steps]
    return torch.stack(slopes).view(model.shape)


@pytest.fixture(params=list(PLANNERS))
def problem(request, _doubles):
    """A model, its converged planner's condition, and the exact gradient of the outcome."""
    (make, value_of), model = PLANNERS[request.param], torch.randn(S, A, 1 + S) / 2
    exact = differences(lambda other: outcome({"q": solve(other, value_of)}), model)
    q = solve(model, value_of)
    return model.requires_grad_(), lambda own: make(own, q), exact


def gradient(value, model):
    return torch.autograd.grad(value, model)[0]


def test_the_woodbury_gradient_is_exact_as_the_damping_vanishes(problem):
    model, condition, exact = problem
    found = gradient(gradients.implicit(condition(model), outcome, 1e-8, True), model)
    torch.testing.assert_close(found, exact, atol=1e-4, rtol=1e-3)


def test_the_identity_gradient_is_one_step_and_points_uphill(problem):
    model, condition, exact = problem
    found = gradient(gradients.implicit(condition(model), outcome, 100.0, False), model)
    step = differences(lambda own: gradients.unrolled(condition(own), outcome, 1, 0.01), model)
    torch.testing.assert_close(found, step, atol=1e-8, rtol=1e-4)
    assert torch.cosine_similarity(found.flatten(), exact.flatten(), 0) > 0.9
    heavy = gradient(gradients.implicit(condition(model), outcome, 100.0, True), model)
    assert (heavy - found).norm() < 0.001 * found.norm()


def test_unrolling_is_differentiated_exactly_and_converges_to_the_exact_gradient(problem):
    model, condition, exact = problem
    rate = 1 / gradients.curvature(condition(model))
    few = differences(lambda own: gradients.unrolled(condition(own), outcome, 3, rate), model)
    found = gradient(gradients.unrolled(condition(model), outcome, 3, rate), model)
    torch.testing.assert_close(found, few, atol=1e-7, rtol=1e-4)
    found = gradient(gradients.unrolled(condition(model), outcome, 400, rate), model)
    torch.testing.assert_close(found, exact, atol=2e-3, rtol=1e-2)
