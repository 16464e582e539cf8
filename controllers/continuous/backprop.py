"""A controller trained by backpropagating through the simulator (Suo et al., 2021)."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from controllers.continuous.base import ContinuousController
from worldmodel.continuous.actor import Base, Pid
from worldmodel.training import Metrics

SMOOTHNESS = 1e-3


class Backprop(ContinuousController):
    """Ascends the return of sampled rollouts, less what the ensemble disagrees about.

    Args:
        base: What the network corrects: the copy of logged `practice`, or `none`.
        pid: For a continuous action, a PID to correct in place of `base`.
        width: Size of the two hidden layers.
        rollouts: Imagined episodes in an update. Each runs in every member.
        rollout_length: The most steps that gradients pass through.
        pessimism: The charge for each standard deviation of the members' returns.
        learning_rate: Peak learning rate of AdamW.
    """

    def __init__(
        self,
        base: Base = "practice",
        pid: dict[str, Pid] | None = None,
        width: PositiveInt = 64,
        rollouts: PositiveInt = 24,
        rollout_length: PositiveInt = 48,
        pessimism: NonNegativeFloat = 0.5,
        learning_rate: PositiveFloat = 3e-3,
    ) -> None:
        super().__init__(width, base, pid, rollouts, rollout_length, learning_rate)
        self.pessimism = pessimism

    def loss(self) -> tuple[Tensor, Metrics]:
        course, charge = self.imagine()
        value = course.value(self.task.discount).view(self.task.model.sizes.members, -1)
        doubt = (value.var(0, correction=0) + 1e-12).sqrt().mean()
        gain = (value.mean() - self.pessimism * doubt) / (self.scale * self.steps)
        # Among equal policies, the one that wears the actuators least.
        travel = (
            (course.control - course.before)[..., : self.actor.n_levers].square().sum(-1).mean()
        )
        loss = charge - gain + SMOOTHNESS * travel
        return loss, {"value": value.mean().detach(), "doubt": doubt.detach()}
