"""Small networks on the belief, shared by the policy, the controllers and the evaluation."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

SUMMED_ROWS = 4096
NEVER = -1e30
"""The logit of a forbidden action. Unlike minus infinity, it can be multiplied by zero."""


def mlp(inputs: int, width: int, outputs: int, layers: int = 1) -> nn.Sequential:
    """A perceptron with `layers` hidden layers."""
    hidden = [
        module
        for size in [inputs] + [width] * (layers - 1)
        for module in (nn.Linear(size, width), nn.SiLU())
    ]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def zeroed(layer: nn.Linear) -> nn.Linear:
    """The layer, set to output zero until it is trained."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def pick(values: Tensor, action: Tensor) -> Tensor:
    """[N, A] at one action a row. An unknown action picks the first, for the caller to mask."""
    return values.gather(-1, action.clamp(min=0)[..., None]).squeeze(-1)


def in_chunks(function: Callable[[Tensor], Tensor], rows: Tensor, size: int) -> Tensor:
    """A function of rows, in parts that fit the cache. An exported graph has no such loop."""
    if torch.compiler.is_exporting() or len(rows) <= (size := size * (1 if rows.is_cpu else 16)):
        return function(rows)
    # Small results that were kept until the end would stop the heap from reusing each part's room.
    first = function(rows[:size])
    results = first.new_empty(len(rows), *first.shape[1:])
    for start in range(0, len(rows), size):
        results[start : start + size] = function(rows[start : start + size]) if start else first
    return results


def ridge(inputs: Tensor, targets: Tensor, penalty: float = 1.0) -> Tensor:
    """[I, O] The coefficients of ridge regression, from rows [N, I] and [N, O]."""
    size = inputs.shape[1]
    sums = torch.zeros(size, size + targets.shape[1], dtype=torch.float64)
    for x, y in zip(inputs.split(SUMMED_ROWS), targets.split(SUMMED_ROWS), strict=True):
        both = torch.cat([x, y], 1).double()
        sums.addmm_(both[:, :size].T, both)
    return torch.linalg.solve(sums[:, :size] + penalty * torch.eye(size), sums[:, size:]).float()


def only_allowed(chances: Tensor, practice: Tensor) -> Tensor:
    """[B, A] The probabilities, with those of forbidden actions handed to practice."""
    kept = chances * (practice > 0)
    return kept + (chances - kept).sum(-1, keepdim=True) * practice


class Situation(NamedTuple):
    """What a controller decides from, for B histories."""

    belief: Tensor
    """[B, Z]"""
    cell: Tensor
    """[B] The prototype row nearest to the current observation."""
    practice: Tensor
    """[B, A] What logged practice would do. It is zero exactly where an action is forbidden."""
    lawful: Tensor
    """[B, A] True where the masks and the hard rules leave an action to a policy."""
    supported: Tensor
    """[B, A] True where the guardian finds support in the logs, or everywhere without one."""

    @classmethod
    def unguarded(cls, belief: Tensor, cell: Tensor, practice: Tensor) -> "Situation":
        return cls(
            belief, cell, practice, practice > 0, torch.ones_like(practice, dtype=torch.bool)
        )

    def within_rules(self, chances: Tensor) -> Tensor:
        """[B, A] These odds, among the lawful actions alone."""
        kept = chances.clamp(min=1e-30) * self.lawful
        return kept / kept.sum(-1, keepdim=True)


class ActionValues(nn.Module):
    """Dueling action values (Wang et al., 2016): a belief's value plus each action's advantage.

    A table adds an advantage for each cell, since a network is slow to learn small effects that
    differ between similar states. `centre` and `scale` put the output in the reward's units.
    """

    centre: Tensor
    scale: Tensor

    def __init__(
        self,
        inputs: int,
        n_cells: int,
        n_actions: int,
        width: int,
        centre: float = 0.0,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.body = nn.Sequential(*list(mlp(inputs, width, 1, layers=2))[:-1])
        self.value = zeroed(nn.Linear(width, 1))
        self.advantage = zeroed(nn.Linear(width, n_actions))
        self.table = nn.Parameter(torch.zeros(n_cells, n_actions))
        self.register_buffer("centre", torch.tensor(centre))
        self.register_buffer("scale", torch.tensor(scale))

    def forward(self, at: Situation) -> Tensor:
        """Q [B, A]. Advantages average zero under logged practice."""
        # One product serves both heads, since a narrow one costs nearly as much as a wide one.
        weight = torch.cat([self.value.weight, self.advantage.weight])
        bias = torch.cat([self.value.bias, self.advantage.bias])
        both = nn.functional.linear(self.body(at.belief), weight, bias)
        value, advantage = both.split([1, len(bias) - 1], -1)
        advantage = advantage + self.table.index_select(0, at.cell)
        value = value - (at.practice * advantage).sum(-1, keepdim=True)
        return torch.addcmul(self.centre, value + advantage, self.scale)
