"""Small one-step models on resamples of the logs. Where they disagree, the logs are silent."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodel.dynamics.layout import action_places
from worldmodel.logs.schema import Schema
from worldmodel.memo import Memo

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

    places: Tensor
    centre: Tensor
    scale: Tensor
    """[outputs] Zero until the members are fitted."""

    def __init__(self, schema: Schema, belief_size: int, n_slots: int, members: int) -> None:
        super().__init__()
        self.members, outputs = members, SLOTS.start + n_slots
        self.register_buffer("places", action_places(schema), persistent=False)
        self.memo, n_parts = Memo[Tensor](), sum(schema.action_shape) + schema.n_actions
        self.read = Layer(members, belief_size, WIDTH)
        # Random, so that members go on disagreeing about an action that the logs never take.
        self.action = nn.Parameter(0.3 * torch.randn(members, n_parts, 2 * WIDTH))
        self.join = Layer(members, WIDTH, WIDTH)
        self.output = Layer(members, WIDTH, outputs)
        self.register_buffer("centre", torch.zeros(outputs))
        self.register_buffer("scale", torch.zeros(outputs))

    def _hidden(self, read: Tensor, action: Tensor) -> Tensor:
        """[M, K * B, WIDTH] From what was read [M, B, WIDTH], and actions [M or 1, K, B]."""

        def table() -> Tensor:
            scale, shift = self.action[:, self.places].sum(2).flatten(0, 1).chunk(2, dim=-1)
            return torch.stack([1 + scale, shift])

        row = action.reshape(len(action), -1) + torch.arange(self.members)[:, None] * len(
            self.places
        )
        shape = self.members, row.shape[1] // read.shape[1], *read.shape[1:]
        scale, shift = (
            F.embedding(row, part).view(shape) for part in self.memo(table, self.action)
        )
        return F.silu(self.join(F.silu(torch.addcmul(shift, read[:, None], scale)).flatten(1, 2)))

    def standardised(self, belief: Tensor, action: Tensor) -> Tensor:
        """[M, B, outputs] For a batch [B] that the members share, or one each [M, B]."""
        read = self.read(belief.expand(self.members, -1, -1))
        return self.output(self._hidden(read, action.view(-1, action.shape[-1])))

    def forward(self, belief: Tensor, action: Tensor) -> Tensor:
        """[M, B, outputs] In the units of the reward and of the slots."""
        return torch.addcmul(self.centre, self.standardised(belief, action), self.scale)

    def disagreement(self, belief: Tensor, action: Tensor) -> Tensor:
        """The members' standard deviation of what actions [..., B] are worth. Zero without them."""
        if self.members < 2:
            return torch.zeros(action.shape)
        hidden = self._hidden(self.read(belief.expand(self.members, -1, -1)), action[None])
        worth = (hidden * self.output.weight[:, None, :, WORTH]).sum(-1) + self.output.bias[
            ..., WORTH
        ]
        variance = (worth - worth.mean(0)).square().sum(0) / (self.members - 1)
        return (self.scale[WORTH] * variance.sqrt()).view(action.shape)
