"""Small one-step models on resamples of the logs. Where they disagree, the logs are silent."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodel.dynamics.layout import action_parts
from worldmodel.logs.schema import Schema

WIDTH = 48
WORTH, REWARD, END, SLOTS = 0, 1, 2, slice(3, None)
"""The outputs: the reward plus the next value, the reward, the ending, and each slot's change."""


class Layer(nn.Module):
    """A linear layer for each member, as one batched product."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class Ensemble(nn.Module):
    """From a belief and an action, each member's mean prediction of the step."""

    parts: Tensor
    centre: Tensor
    scale: Tensor
    """[outputs] Zero until the members are fitted."""

    def __init__(self, schema: Schema, belief_size: int, n_slots: int, members: int) -> None:
        super().__init__()
        self.members, outputs = members, SLOTS.start + n_slots
        self.register_buffer("parts", action_parts(schema), persistent=False)
        self.read = Layer(members, belief_size, WIDTH)
        # Random, so that members go on disagreeing about an action that the logs never take.
        self.action = nn.Parameter(0.3 * torch.randn(members, self.parts.shape[1], 2 * WIDTH))
        self.join = Layer(members, WIDTH, WIDTH)
        self.output = Layer(members, WIDTH, outputs)
        self.register_buffer("centre", torch.zeros(outputs))
        self.register_buffer("scale", torch.zeros(outputs))

    def standardised(self, belief: Tensor, action: Tensor) -> Tensor:
        """[M, B, outputs] For a batch [B] that the members share, or one each [M, B]."""
        read = self.read(belief.expand(self.members, -1, -1))
        table = self.parts @ self.action
        first = torch.arange(self.members)[:, None] * len(self.parts)
        scale, shift = F.embedding(first + action, table.flatten(0, 1)).chunk(2, dim=-1)
        return self.output(F.silu(self.join(F.silu(torch.addcmul(shift, read, 1 + scale)))))

    def forward(self, belief: Tensor, action: Tensor) -> Tensor:
        """[M, B, outputs] In the units of the reward and of the slots."""
        return torch.addcmul(self.centre, self.standardised(belief, action), self.scale)

    def disagreement(self, belief: Tensor, action: Tensor) -> Tensor:
        """[B] The members' standard deviation of what a step is worth. Zero without members."""
        if self.members < 2:
            return torch.zeros(len(action))
        worth = self(belief, action)[..., WORTH]
        return ((worth - worth.mean(0)).square().sum(0) / (self.members - 1)).sqrt()
