"""Constrained policy optimisation (Achiam et al., 2017), on imagined episodes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from controllers.policy_gradient import PolicyGradient
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.model import WorldModel
from worldmodel.networks import Situation
from worldmodel.rollout import while_running
from worldmodel.tuples import take

STEPS_PER_EPOCH, STATES, DAMPING, BACKTRACKS, SWEEPS = 10, 1024, 0.01, 8, 50
OVERDRAFT = 0.02
"""Of a cost's scale."""
FIRST_PULL, LAST_PULL = 0.05, 0.002
"""The weight of the KL divergence from practice, in deviations of the return. Without it the
policy hardens before the critics are right, and an action that it has dropped has no gradient."""


def conjugate_gradient(
    product: Callable[[Tensor], Tensor], b: Tensor, iterations: int = 10
) -> Tensor:
    """Solve F x = b for a positive definite F, given the product with it."""
    x, residual, direction = torch.zeros_like(b), b, b
    for _ in range(iterations):
        if (size := residual @ residual) <= 1e-12 * (b @ b):
            break
        along = product(direction)
        rate = size / (direction @ along)
        x, residual = x + rate * direction, residual - rate * along
        direction = residual + (residual @ residual) / size * direction
    return x


def constrained_step(gram: Tensor, excess: Tensor, radius: float) -> Tensor:
    """Maximise g.x subject to excess + B x <= 0 and x' F x / 2 <= radius.

    With G = [g, B], `gram` is G inverse(F) G', and x is inverse(F) G' times the result [1 + C].
    For a given step along g, the multipliers come from Hildreth's sweeps, and bisection finds the
    longest that fits. Where no x meets the limits, this gives the paper's recovery step.
    """
    products, limits = (
        gram.double().numpy(force=True) + 1e-30 * np.eye(len(gram)),
        excess.numpy(force=True),
    )

    def projected(rate: float) -> tuple[NDArray, float]:
        weights = rate * np.eye(len(gram))[0]
        for i in list(range(1, len(gram))) * (1 if len(gram) < 3 else SWEEPS):
            above = limits[i - 1] + products[i] @ weights
            weights[i] = min(0.0, weights[i] - above / products[i, i])
        return weights, weights @ products @ weights / (2 * radius)

    low, high = 0.0, 100 * (2 * radius / products[0, 0]) ** 0.5
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if projected(middle)[1] <= 1 else (low, middle)
    weights, size = projected(low)
    return torch.tensor(weights / max(1.0, size) ** 0.5, dtype=torch.float32)


class CPO(PolicyGradient):
    """The actor takes natural-gradient steps that keep the linearised limits, in place of AdamW's.

    Args:
        radius: The mean KL divergence that one step may move the policy.
    """

    def __init__(self, radius: PositiveFloat = 0.02, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.radius, self.pull = radius, LAST_PULL

    def on_train_batch_start(self, *_: object) -> None:
        self.pull = FIRST_PULL * (LAST_PULL / FIRST_PULL) ** self.progress**2

    def prepare(self, model: WorldModel, train: Beliefs, validation: Beliefs) -> None:
        super().prepare(model, train, validation)
        # The actor's outputs are then logits, so that the damping means the same for any reward.
        self.rule.values.scale.copy_(self.rule.temperature)
        self.rule.values.centre.zero_()

    def actor_loss(self, q: Tensor, at: Situation) -> Tensor:
        return torch.zeros(())

    def steer(self) -> None:
        if self.updates % (self.updates_per_epoch // STEPS_PER_EPOCH):
            return
        lagrangian, seen = self.lagrangian, list[tuple[Situation, Tensor]]()
        self.rule.price.zero_()
        lagrangian.note(reading := lagrangian.audit.read(self.rule, share=0.1, seen=seen))
        lagrangian.watch(reading.excess > 0, updates=self.updates_per_epoch)
        visited, watched = while_running(seen), list(lagrangian.targets)
        at = take(visited, torch.randint(len(visited.cell), (STATES,)))
        with torch.no_grad():
            costs = [self.rule.costs[i](at) / lagrangian.audit.scale[i] for i in watched]
            departure = (self.rule(at).clamp(min=1e-9) / at.practice.clamp(min=1e-9)).log()
            worth = self.critic(at) / self.critic.scale - self.pull * departure
            values = torch.stack([worth, *costs])
        length = len(visited.cell) / len(seen[0][1])
        self.improve(at, length * values, reading.excess[watched])

    def improve(self, at: Situation, values: Tensor, excess: Tensor) -> None:
        """One step, from the reward's and the costs' action values [1 + C, B, A] where it goes."""
        rule = self.rule
        weights = [weight for weight in rule.values.parameters() if weight.requires_grad]
        start, log_policy = parameters_to_vector(weights).detach(), rule.tilt(rule.values(at), at)
        before = log_policy.detach()

        def change(log_policy: Tensor) -> Tensor:
            return ((log_policy.exp() - before.exp()) * values).sum(-1).mean(-1)

        def gradient(output: Tensor, along: Tensor | None = None, graph: bool = False) -> Tensor:
            parts = torch.autograd.grad(output, weights, along, True, graph, materialize_grads=True)
            return torch.cat([part.flatten() for part in parts])

        # F = J' diag(policy) J for the Jacobian J of the log-policy. J v is the gradient of J' u.
        probe = torch.zeros_like(before, requires_grad=True)
        transposed = gradient(log_policy, probe, graph=True)

        def fisher(vector: Tensor) -> Tensor:
            (forward,) = torch.autograd.grad(transposed, probe, vector, retain_graph=True)
            return gradient(log_policy, before.exp() * forward / len(before)) + DAMPING * vector

        slopes = torch.stack([gradient(part) for part in change(log_policy)])
        natural = torch.stack([conjugate_gradient(fisher, slope) for slope in slopes])
        # Conjugate gradients stop early, so the step is solved exactly within the span they found.
        curvature = natural @ torch.stack([fisher(vector) for vector in natural]).T
        reach = (slopes @ natural.T).double()
        basis = torch.linalg.pinv(curvature.double(), rtol=1e-7, hermitian=True) @ reach.T
        step = (basis.float() @ constrained_step(reach @ basis, excess, self.radius)) @ natural
        with torch.no_grad():
            for shrink in 0.6 ** torch.arange(BACKTRACKS):
                vector_to_parameters(start + shrink * step, weights)
                after = rule.tilt(rule.values(at), at)
                gain, spent = change(after).split([1, len(excess)])
                divergence = (before.exp() * (before - after)).sum(-1).mean()
                useful = gain > 0 or (excess > 0).any()
                # At a limit, any curvature would refuse every step. The next one pays it back.
                affordable = (spent <= (-excess).clamp(min=0) + OVERDRAFT).all()
                if divergence <= self.radius and useful and affordable:
                    return
            vector_to_parameters(start, weights)
