"""Double DQN (van Hasselt et al., 2016) with a dueling network, on imagined steps."""

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from controllers.base import Controller
from controllers.imagination import Transition
from worldmodel.networks import combine, pick, sample, take
from worldmodel.training import Metrics


class Replay:
    """The latest `capacity` batches of transitions."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.added = capacity, 0

    def add(self, batch: Transition) -> None:
        size = len(batch.action)
        if not self.added:
            rows = self.capacity * size
            self.store = combine(lambda part: part.new_empty(rows, *part.shape[1:]), batch)
        start = self.added % self.capacity * size
        combine(lambda stored, part: stored[start : start + size].copy_(part), self.store, batch)
        self.added += 1
        self.filled = min(self.added, self.capacity) * size

    def sample(self, n: int) -> Transition:
        return take(self.store, torch.randint(self.filled, (n,)))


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
    """

    def __init__(
        self,
        width: PositiveInt = 128,
        population: PositiveInt = 512,
        batch_size: PositiveInt = 1024,
        rollout_length: PositiveFloat = 10.0,
        caution: PositiveFloat = 1.0,
        learning_rate: PositiveFloat = 3e-3,
    ) -> None:
        super().__init__(width, population, rollout_length, caution, learning_rate)
        self.batch_size = batch_size
        self.replay = Replay(capacity=32)

    def loss(self) -> tuple[Tensor, Metrics]:
        with torch.no_grad():
            self.track_critic()
            now = self.imagination.situation
            self.replay.add(self.imagination.step(sample(self.exploring(self.rule(now), now))))
            batch = self.replay.sample(self.batch_size)
            target = batch.reward + batch.carry * self.next_value(batch)
        q = pick(self.critic(batch.now), batch.action)
        return ((q - target) / self.critic.scale).square().mean(), {"q": q.detach().mean()}
