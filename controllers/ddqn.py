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
        population: Episodes imagined side by side.
        batch_size: Replayed steps in an update.
        rollout_length: Mean number of imagined steps before going back to a logged history.
        caution: Multiplies the gain that is needed to depart from logged practice.
        learning_rate: Peak learning rate of AdamW.
        pessimism: The charge on a step for each standard deviation of the ensemble.
        priority: The exponent of prioritised replay. At 0, replay is uniform.
        imagine_every: The updates for each step that the population takes.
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
        imagine_every: PositiveInt = 1,
    ) -> None:
        super().__init__(width, population, rollout_length, caution, learning_rate, pessimism)
        self.batch_size, self.imagine_every = batch_size, imagine_every
        self.replay = Replay(capacity=32, exponent=priority)

    def loss(self) -> tuple[Tensor, Metrics]:
        self.track_critic()
        if not self.replay.added or self.updates % self.imagine_every == 0:
            with torch.no_grad():
                now = self.imagination.situation
                action = self.imagination.choose(self.exploring(self.rule(now), now))
                self.replay.add(self.imagination.step(action))
        batch, index, weight = self.replay.sample((self.share_of(self.batch_size) + 1) // 2)
        errors = self.errors(batch, q := self.critic(batch.now))
        loss, counted = self.critic_loss(errors, batch.now, weight)
        self.replay.note_errors(index, counted)
        return loss, {"q": pick(q.detach(), batch.action).mean()}
