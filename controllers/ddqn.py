"""Double DQN (van Hasselt et al., 2016) with a dueling network, on imagined steps."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from controllers.planning import Controller
from controllers.replay import Replay
from worldmodel.networks import pick
from worldmodel.training import Metrics


class DoubleDQN(Controller):
    """The online network chooses the next action and the target network values it.

    The choice is the rule's, not the argmax, so Q is the value of the policy that is deployed.

    Args:
        width: Size of the two hidden layers.
        population: Episodes imagined side by side. Each takes one step per update.
        batch_size: Replayed steps in an update.
        rollout_length: Mean number of imagined steps before going back to a logged history.
        caution: Multiplies the gain that is needed to depart from logged practice.
        learning_rate: Peak learning rate of AdamW.
        pessimism: The charge on a step for each standard deviation of the ensemble.
        priority: The exponent of prioritised replay. At 0, replay is uniform.
    """

    def __init__(
        self,
        width: PositiveInt = 128,
        population: PositiveInt = 512,
        batch_size: PositiveInt = 1024,
        rollout_length: PositiveFloat = 10.0,
        caution: PositiveFloat = 1.0,
        learning_rate: PositiveFloat = 5e-3,
        pessimism: NonNegativeFloat = 0.1,
        priority: NonNegativeFloat = 0.6,
    ) -> None:
        super().__init__(width, population, rollout_length, caution, learning_rate, pessimism)
        self.batch_size = batch_size
        self.replay = Replay(capacity=32, exponent=priority)

    def loss(self) -> tuple[Tensor, Metrics]:
        with torch.no_grad():
            self.track_critic()
            now = self.imagination.situation
            action = self.imagination.choose(self.exploring(self.rule(now), now))
            self.replay.add(self.imagination.step(action))
        batch, index, weight = self.replay.sample((self.batch_size + 1) // 2)
        errors = self.errors(batch, q := self.critic(batch.now))
        loss, counted = self.critic_loss(errors, batch.now, weight)
        self.replay.note_errors(index, counted)
        return loss, {"q": pick(q.detach(), batch.action).mean()}
