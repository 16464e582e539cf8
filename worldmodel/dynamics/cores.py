"""Interchangeable recurrent cores. Each turns embedded rows into a memory [B, size]."""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from worldmodel.dynamics.gru import Recurrence

CoreName = Literal["gru", "lstm", "ssm", "none"]


class Core(nn.Module):
    """The memoryless baseline, and what the others share."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size

    def step(self, row: Tensor, memory: Tensor) -> Tensor:
        return memory

    def run(self, packed: PackedSequence) -> Tensor:
        """The memory after each row of whole sequences, in packed order."""
        memory, memories = packed.data.new_zeros(int(packed.batch_sizes[0]), self.size), []
        for row in packed.data.split(packed.batch_sizes.tolist()):
            memories.append(memory := self.step(row, memory[: len(row)]))
        return torch.cat(memories)


class GRU(nn.GRU):
    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size)
        self.size = size

    def step(self, row: Tensor, memory: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return self(row[None], memory[None])[0][0]
        return torch.gru_cell(row, memory, *self.all_weights[0])

    def run(self, packed: PackedSequence) -> Tensor:
        read, recall, read_bias, recall_bias = self.all_weights[0]
        inputs = nn.functional.linear(packed.data, read, read_bias).to(recall.dtype)
        with torch.autocast(inputs.device.type, enabled=False):
            return Recurrence.apply(inputs, recall, recall_bias, packed.batch_sizes.tolist())


class LSTM(Core):
    """Its memory is the output and then the cell, since a rollout may branch from any row."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, 2 * size)
        self.cell = nn.LSTMCell(inputs, size)

    def step(self, row: Tensor, memory: Tensor) -> Tensor:
        return torch.cat(self.cell(row, memory.chunk(2, dim=-1)), dim=-1)


class DiagonalSSM(Core):
    """h' = lambda * h + B row, with complex eigenvalues lambda = exp(-exp(nu) + i theta).

    They stay inside the unit circle, so no rollout can diverge; being complex, a few of them
    can oscillate (Ran-Milo et al., 2024). The memory holds the real parts, then the imaginary.
    """

    def __init__(self, inputs: int, size: int) -> None:
        modes = math.ceil(size / 2)
        super().__init__(inputs, 2 * modes)
        self.write = nn.Linear(inputs, 2 * modes, bias=False)
        self.nu = nn.Parameter(torch.empty(modes).uniform_(math.log(0.02), 0))
        self.theta = nn.Parameter(math.pi * torch.rand(modes).square())

    def step(self, row: Tensor, memory: Tensor) -> Tensor:
        radius = (-self.nu.exp()).exp()
        cos, sin = radius * self.theta.cos(), radius * self.theta.sin()
        real, imaginary = memory.chunk(2, dim=-1)
        turned = torch.cat([cos * real - sin * imaginary, sin * real + cos * imaginary], dim=-1)
        # This gain gives slow and fast modes the same variance.
        return torch.addcmul(turned, self.write(row), (1 - radius.square()).sqrt().repeat(2))


CORES: dict[str, type[Core] | type[GRU]] = {
    "gru": GRU,
    "lstm": LSTM,
    "ssm": DiagonalSSM,
    "none": Core,
}


@torch.no_grad()
def shrink(core: nn.Module, scale: float) -> None:
    """Scale the initial weights. From near zero, a wide core learns only the dynamics that the
    logs show, and so extrapolates in time (Cohen-Karlik et al., 2023)."""
    for name, parameter in core.named_parameters():
        if name not in ("nu", "theta"):
            parameter.mul_(scale)
