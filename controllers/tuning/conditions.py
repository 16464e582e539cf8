"""What a converged planner satisfies, on imagined steps that carry the model's gradient."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call

from controllers.planning import Controller
from controllers.transition import Transition
from controllers.tuning.gradients import Condition, Weights
from worldmodel.draws import sample
from worldmodel.dynamics.encoder import State
from worldmodel.networks import ActionValues, Situation, pick
from worldmodel.rule import Rule
from worldmodel.tuples import combine


class Choice(NamedTuple):
    """k imagined actions, and how much better than usual each turned out."""

    now: Situation
    action: Tensor
    chances: Tensor
    """[k, A] What the action was drawn from."""
    advantage: Tensor


def _trained(values: ActionValues) -> Weights:
    return {name: weight for name, weight in values.named_parameters() if weight.requires_grad}


def bellman(critic: ActionValues, rule: Rule, steps: Transition) -> Condition:
    """The temporal-difference errors have no component along the gradient of Q."""

    def terms(weights: Weights, steps: Transition) -> tuple[Tensor, Tensor]:
        q, later = (functional_call(critic, weights, (at,)) for at in (steps.now, steps.next))
        value = (rule.tilt(later, steps.next).exp() * later).sum(-1)
        taken = pick(q, steps.action)
        return taken / critic.scale, (taken - steps.reward - steps.carry * value) / critic.scale

    return Condition(_trained(critic), terms, steps)


def policy_gradient(actor: ActionValues, choices: Choice) -> Condition:
    """The gradient of the return, less the cost of departing from practice, is zero.

    An action's score is its log-probability times the temperature, which is its advantage by the
    actor. H is then the Fisher matrix.
    """

    def terms(weights: Weights, choices: Choice) -> tuple[Tensor, Tensor]:
        q = functional_call(actor, weights, (choices.now,))
        score = (pick(q, choices.action) - (choices.chances * q).sum(-1)) / actor.scale
        return score, score - choices.advantage / actor.scale

    return Condition(_trained(actor), terms, choices)


def branch(controller: Controller, state: State, replay: Tensor, length: int) -> list[Transition]:
    """`length` imagined steps from these histories: one that explores, then the controller's own.

    Rewards and endings are differentiable. The draw of the next prototype adds a score function
    to the reward, with each cell's worth as its control variate.
    """
    imagination = controller.imagination
    model, worth = imagination.simulator.model, imagination.cell_value
    steps, now = list[Transition](), model.situation(state)
    chances = controller.exploring(controller.rule(now).detach(), now)
    for _ in range(length):
        step = imagination.simulator.imagine(state, action := sample(chances), replay)
        state = combine(Tensor.detach, step.state)
        with torch.no_grad():
            after = model.situation(state)
            chances = controller.rule(after)
            surprise = (chances * controller.critic(after)).sum(-1) - worth[step.drawn]
        goes_on = (1 - step.end) * (state.step < (model.schema.horizon or torch.inf))
        carry = imagination.logs.discount * goes_on
        luck = step.shares @ worth + surprise * pick(step.shares, step.drawn).log()
        reward = step.reward + carry * (luck - luck.detach())
        steps.append(Transition(now, action, reward, carry, after, goes_on == 0))
        now = after
    return steps


def first_choice(controller: Controller, steps: list[Transition]) -> Choice:
    """The first action of each rollout, with the critic's advantage corrected by every step."""
    critic, rule, first = controller.critic, controller.rule, steps[0]
    with torch.no_grad():
        chances = controller.exploring(rule(first.now), first.now)
        q = critic(first.now)
    advantage, reach = pick(q, first.action) - (chances * q).sum(-1), torch.ones(())
    for step in steps:
        with torch.no_grad():
            later = (rule(step.next) * critic(step.next)).sum(-1)
            expected = pick(critic(step.now), step.action)
        advantage = advantage + reach * (step.reward + step.carry * later - expected)
        reach = reach * step.carry.detach()
    return Choice(first.now, first.action, chances, advantage)
