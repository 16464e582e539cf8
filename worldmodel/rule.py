"""The decision rule that every controller trains: logged practice, tilted towards gain."""

import torch
from torch import Tensor, nn

from worldmodel.networks import ActionValues, Situation


class Rule(nn.Module):
    """pi(a) is proportional to practice(a) * exp(trust * advantage(a) / temperature).

    This maximises value less `temperature` times the divergence from practice. Where no action
    has an advantage, or `trust` is zero, it is logged practice exactly.
    """

    temperature: Tensor
    """The advantage, in the reward's units, that multiplies an action's odds by e."""
    rare: Tensor
    """An action that practice takes less often than this is hardly credited with any gain."""
    trust: Tensor
    """From 0 to 1: how much of the advantages the validation logs bear out."""

    def __init__(self, values: ActionValues, temperature: float = 1.0, rare: float = 0.0) -> None:
        super().__init__()
        self.values = values
        self.register_buffer("temperature", torch.tensor(temperature))
        self.register_buffer("rare", torch.tensor(rare))
        self.register_buffer("trust", torch.tensor(1.0))

    def forward(self, at: Situation) -> Tensor:
        """[B, A] Action probabilities."""
        return self.tilt(self.values(at), at.practice).exp()

    def tilt(self, q: Tensor, practice: Tensor, soften: float = 1.0) -> Tensor:
        """[B, A] Log-probabilities given action values q, at `soften` times the temperature."""
        practice = practice.clamp(min=1e-12)
        advantage = q - (practice * q).sum(-1, keepdim=True)
        support = 1 / (1 + (self.rare / practice).square())
        credited = torch.where(advantage > 0, advantage * support, advantage)
        return (practice.log() + self.trust * credited / (soften * self.temperature)).log_softmax(
            -1
        )
