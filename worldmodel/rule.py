"""The decision rule that every controller trains: logged practice, tilted towards gain."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from worldmodel.networks import NEVER, ActionValues, Situation

TOLL = 0.5
"""Temperatures of gain that are written off for each unit of variance that an action would add."""
TOLL_SHARE = 0.8
"""The most of a gain that the toll may take. The rest keeps a gradient alive."""
LEAST_TRUST = 0.05
"""Costs count at least this much, so that a limit is pursued even where no gain is trusted."""


def average_out(
    q: Tensor, practice: Tensor, shape: tuple[int, ...], columns: list[int]
) -> tuple[Tensor, Tensor]:
    """[B, A] each: an action's value and probability when practice chooses these columns."""
    if not columns:
        return q, practice
    axes, grid = [1 + column for column in columns], practice.clamp(min=1e-12).unflatten(1, shape)
    total = grid.sum(axes, keepdim=True)
    mean = (grid * q.unflatten(1, shape)).sum(axes, keepdim=True) / total
    return mean.expand_as(grid).flatten(1), total.expand_as(grid).flatten(1)


class Rule(nn.Module):
    """pi(a) is proportional to practice(a) * exp(trust * advantage(a) / temperature).

    Where no action has an advantage, or `trust` is zero, it is logged practice exactly. A gain
    counts for less the more rarely practice takes the action: it is less sure, and a policy that
    pursues it cannot be verified.

    It takes only lawful actions and, once it departs from practice at all, only supported ones.
    Where none is supported it follows practice. Each cost still to come is charged at its `price`.
    """

    temperature: Tensor
    """The advantage, in the reward's units, that multiplies an action's odds by e."""
    rare: Tensor
    """An action that practice takes less often than this is hardly credited with any gain."""
    trust: Tensor
    """From 0 to 1: how surely the validation logs bear the advantages out."""
    left: Tensor
    """[action columns] True for those left to practice, since they showed no effect."""
    price: Tensor
    """[C] The Lagrange multiplier of each of `costs`."""
    frozen: tuple[list[int], list[int]] | None = None

    def __init__(
        self,
        values: ActionValues,
        action_shape: tuple[int, ...],
        temperature: float = 1.0,
        rare: float = 0.0,
        costs: Sequence[ActionValues] = (),
    ) -> None:
        super().__init__()
        self.values, self.action_shape = values, action_shape
        self.register_buffer("temperature", torch.tensor(temperature))
        self.register_buffer("rare", torch.tensor(rare))
        self.register_buffer("trust", torch.tensor(1.0))
        self.register_buffer("left", torch.zeros(len(action_shape), dtype=torch.bool))
        self.costs = nn.ModuleList(costs)
        self.register_buffer("price", torch.zeros(len(costs)))

    def forward(self, at: Situation) -> Tensor:
        """[B, A] Action probabilities."""
        return self.tilt(self.values(at), at).exp()

    def _fixed(self) -> tuple[list[int], list[int]]:
        """The columns that are left to practice, and the costs that have a price."""
        return self.frozen or (
            self.left.nonzero()[:, 0].tolist(),
            self.price.nonzero()[:, 0].tolist(),
        )

    def freeze(self) -> None:
        """Training is over, so nothing need depend on the values of tensors, as export requires."""
        self.frozen = self._fixed()

    @torch.no_grad()
    def charge(self, at: Situation) -> Tensor:
        """[B, A] The priced total of the costs that each action leads to."""
        _, priced = self._fixed()
        return torch.stack([self.price[i] * self.costs[i](at) for i in priced]).sum(0)

    def tilt(self, q: Tensor, at: Situation, soften: float = 1.0) -> Tensor:
        """[B, A] Log-probabilities given action values q, at `soften` times the temperature."""
        practice, trust = at.practice.clamp(min=1e-12), self.trust
        left, priced = self._fixed()
        q, usual = average_out(q, practice, self.action_shape, left)
        if priced:
            trust = trust.clamp(min=LEAST_TRUST)
            q = (self.trust * q - self.charge(at)) / trust
        vouched = at.lawful & at.supported
        departs = vouched.any(-1, keepdim=True) & (trust > 0)
        is_open = at.lawful & (at.supported | ~departs)
        among = practice * is_open
        advantage = q - (among * q).sum(-1, keepdim=True) / among.sum(-1, keepdim=True)
        support = 1 / (1 + (self.rare / usual).square())
        # Committing to an action gives its importance ratio a variance of 1 / usual - 1.
        toll = TOLL * self.temperature * (1 / usual - 1)
        gain = advantage - torch.minimum(TOLL_SHARE * advantage, toll)
        credited = torch.where(advantage > 0, gain * support, advantage)
        scores = credited * (departs * trust / (soften * self.temperature))
        return (practice.log() + scores).masked_fill(~is_open, NEVER).log_softmax(-1)
