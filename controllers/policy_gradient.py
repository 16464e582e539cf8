"""An actor-critic policy gradient on fresh imagined rollouts."""

import copy

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from controllers.base import Controller
from controllers.imagination import Transition
from worldmodel.networks import ActionValues, join, pick, sample
from worldmodel.training import Metrics

TRACE = 0.7
FIRST_SOFTENING = 40.0


class PolicyGradient(Controller):
    """The actor climbs the critic's value, less the cost of departing from logged practice.

    The gradient is summed over all actions and not sampled (Allen et al., 2017). It vanishes
    for actions that the actor has dropped, so the actor starts soft and sharpens as it trains.

    Args:
        width: Size of the two hidden layers of the actor and of the critic.
        population: Episodes imagined side by side.
        unroll: Steps that each takes per update.
        rollout_length: Mean number of imagined steps before going back to a logged history.
        caution: Multiplies the gain that is needed to depart from logged practice.
        learning_rate: Peak learning rate of AdamW.
    """

    def __init__(
        self,
        width: PositiveInt = 128,
        population: PositiveInt = 320,
        unroll: PositiveInt = 2,
        rollout_length: PositiveFloat = 10.0,
        caution: PositiveFloat = 1.0,
        learning_rate: PositiveFloat = 3e-3,
    ) -> None:
        super().__init__(width, population, rollout_length, caution, learning_rate)
        self.unroll = unroll

    def actor(self) -> ActionValues:
        return copy.deepcopy(self.critic)

    def plan(self, progress: float) -> tuple[Tensor, Metrics]:
        self.track_critic()
        batch, target = self.rollout()
        q = self.critic(batch.now)
        critic_loss = ((pick(q, batch.action) - target) / self.critic.scale).square().mean()

        soften = FIRST_SOFTENING ** max(0.0, 1 - progress / 0.8)
        scores = self.rule.values(batch.now)
        log_policy = self.rule.tilt(scores, batch.now.practice, soften)
        # J = E[Q] - temperature * KL(policy, practice). The critic's own tilt is
        # log practice + Q / temperature, up to a constant that does not move the gradient.
        worth = self.rule.tilt(q.detach(), batch.now.practice, soften) - log_policy
        objective = (log_policy.exp() * worth).sum(-1).mean() * soften * self.rule.temperature
        actor_loss = -objective / self.critic.scale
        metrics = {"critic_loss": critic_loss.detach(), "actor_loss": actor_loss.detach()}
        return critic_loss + actor_loss, metrics

    @torch.no_grad()
    def rollout(self) -> tuple[Transition, Tensor]:
        """`unroll` steps of the population, with their Retrace targets (Munos et al., 2016)."""
        steps, follows = [], []
        for _ in range(self.unroll):
            now = self.imagination.situation
            policy = self.rule(now)
            exploring = self.exploring(policy, now)
            action = sample(exploring)
            steps.append(self.imagination.step(action))
            follows.append(TRACE * (pick(policy, action) / pick(exploring, action)).clamp(max=1))

        targets, correction = [], torch.zeros(())
        for step, follow in zip(reversed(steps), reversed(follows), strict=True):
            later = self.next_value(step) + ~step.restarted * correction
            target = step.reward + step.carry * later
            taken = pick(self.target(step.now), step.action)
            correction = follow * (target - taken)
            targets.append(target)
        return join(*steps), torch.cat(targets[::-1])
