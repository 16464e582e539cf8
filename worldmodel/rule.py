"""The decision rule that every controller trains: logged practice, tilted towards gain."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from worldmodel.memo import Memo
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
        self.memo = Memo[tuple[list[int], ...]]()

    def forward(self, at: Situation) -> Tensor:
        """[B, A] Action probabilities."""
        return self._logits(self.values(at), at).softmax(-1)

    def _fixed(self) -> tuple[list[int], ...]:
        """The columns that are left to practice, and the costs that have a price."""
        both = self.left, self.price
        return self.memo(lambda: tuple(part.nonzero()[:, 0].tolist() for part in both), *both)

    @torch.no_grad()
    def charge(self, at: Situation) -> Tensor:
        """[B, A] The priced total of the costs that each action leads to."""
        _, priced = self._fixed()
        return torch.stack([self.price[i] * self.costs[i](at) for i in priced]).sum(0)

    def tilt(self, q: Tensor, at: Situation, soften: float = 1.0) -> Tensor:
        """[B, A] Log-probabilities given action values q, at `soften` times the temperature."""
        return self._logits(q, at, soften).log_softmax(-1)

    def _logits(self, q: Tensor, at: Situation, soften: float = 1.0) -> Tensor:
        practice, trust = at.practice.clamp(min=1e-12), self.trust
        left, priced = self._fixed()
        q, usual = average_out(q, practice, self.action_shape, left)
        if priced:
            trust = trust.clamp(min=LEAST_TRUST)
            q = (self.trust * q - self.charge(at)) / trust
        # Masks are numbers here, since a CPU multiplies several times faster than it selects.
        lawful, vouched = at.lawful.float(), (at.lawful & at.supported).float()
        departs = vouched.amax(-1, keepdim=True) * (trust > 0)
        is_open = torch.lerp(lawful, vouched, departs)
        among = practice * is_open
        advantage = q - (among * q).sum(-1, keepdim=True) / among.sum(-1, keepdim=True)
        ahead, rarity = advantage.relu(), usual.reciprocal()
        # Committing to an action gives its importance ratio a variance of 1 / usual - 1.
        gain = ahead - torch.minimum(TOLL_SHARE * ahead, (TOLL * self.temperature) * (rarity - 1))
        credited = torch.addcdiv(advantage - ahead, gain, (self.rare * rarity).square() + 1)
        sharpness = departs * (trust / (soften * self.temperature))
        return torch.addcmul(practice.log(), credited, sharpness).add(1 - is_open, alpha=NEVER)
