"""An actor-critic policy gradient on fresh imagined rollouts."""

import copy

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from controllers.planning import Controller
from controllers.transition import Transition
from worldmodel.networks import NEVER, ActionValues, Situation, pick
from worldmodel.training import Metrics
from worldmodel.tuples import join

TRACE = 0.7


class PolicyGradient(Controller):
    """The actor climbs the critic's value, less the cost of departing from logged practice.

    The gradient is summed over all actions and not sampled (Allen et al., 2017). Actions are
    weighted by the exploring policy: under the actor's own, one that it had dropped would get no
    gradient and never come back.

    Args:
        width: Size of the two hidden layers of the actor and of the critic.
        population: Episodes imagined side by side.
        unroll: Steps that each takes per update.
        rollout_length: Mean number of imagined steps before going back to a logged history.
        caution: Multiplies the gain that is needed to depart from logged practice.
        learning_rate: Peak learning rate of AdamW.
        pessimism: The charge on a step for each standard deviation of the ensemble.
    """

    def __init__(
        self,
        width: PositiveInt = 128,
        population: PositiveInt = 320,
        unroll: PositiveInt = 2,
        rollout_length: PositiveFloat = 10.0,
        caution: PositiveFloat = 1.0,
        learning_rate: PositiveFloat = 3e-3,
        pessimism: NonNegativeFloat = 0.1,
    ) -> None:
        super().__init__(width, population, rollout_length, caution, learning_rate, pessimism)
        self.unroll = unroll

    def actor(self) -> ActionValues:
        return copy.deepcopy(self.critic)

    def loss(self) -> tuple[Tensor, Metrics]:
        self.track_critic()
        batch, target = self.rollout()
        q = self.critic(batch.now)
        errors = (pick(q, batch.action) - target) / self.critic.scale
        critic_loss, _ = self.critic_loss(errors, batch.now)

        actor_loss = self.actor_loss(q.detach(), batch.now)
        metrics = {"critic_loss": critic_loss.detach(), "actor_loss": actor_loss.detach()}
        return critic_loss + actor_loss, metrics

    def actor_loss(self, q: Tensor, at: Situation) -> Tensor:
        """A loss with the policy gradient of E[Q] - temperature * KL(policy, practice)."""
        rule = self.rule
        log_policy = rule.tilt(rule.values(at), at)
        with torch.no_grad():
            # The critic's own tilt is log practice + Q / temperature, less a constant.
            worth = rule.temperature * (rule.tilt(q, at) - log_policy)
            weight = self.exploring(log_policy.exp(), at) * (log_policy > NEVER / 2)
            weight = weight / weight.sum(-1, keepdim=True)
            advantage = worth - (weight * worth).sum(-1, keepdim=True)
        unit = rule.temperature / self.critic.scale**2
        return -unit * (weight * advantage * log_policy).sum(-1).mean()

    @torch.no_grad()
    def rollout(self) -> tuple[Transition, Tensor]:
        """`unroll` steps of the population, with their Retrace targets (Munos et al., 2016)."""
        steps, follows = [], []
        for _ in range(self.unroll):
            now = self.imagination.situation
            policy = self.rule(now)
            exploring = self.exploring(policy, now)
            action = self.imagination.choose(exploring)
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
