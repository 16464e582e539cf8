"""Small networks on the belief, shared by the policy, the controllers and the evaluation."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from worldmodel.devices import CPU, moved, on

Batch = TypeVar("Batch", bound=tuple[Any, ...])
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


def sample(probabilities: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """One index from each distribution on the last axis. Several times faster than multinomial."""
    return quantile(probabilities, torch.rand(probabilities.shape[:-1], generator=generator))


def quantile(probabilities: Tensor, share: Tensor) -> Tensor:
    """The index at which each distribution on the last axis passes this share of its total."""
    cumulative = probabilities.detach().cumsum(-1)
    index = torch.searchsorted(cumulative, share[..., None] * cumulative[..., -1:], right=True)
    return index.squeeze(-1).clamp(max=cumulative.shape[-1] - 1)


def scattered(n: int, dimensions: int) -> Tensor:
    """[n, dimensions] Fixed points that cover the unit cube evenly."""
    with on(CPU):
        points = torch.quasirandom.SobolEngine(dimensions).draw(n)
    return moved(points)


def in_chunks(function: Callable[[Tensor], Tensor], rows: Tensor, size: int) -> Tensor:
    """A function of rows, in parts that fit the cache. An exported graph has no such loop."""
    if torch.compiler.is_exporting() or len(rows) <= (size := size * (1 if rows.is_cpu else 16)):
        return function(rows)
    return torch.cat([function(part) for part in rows.split(size)])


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


def combine(function: Callable[..., Tensor], *batches: Batch) -> Batch:
    """Apply a function to the matching tensors of named tuples, which may be nested."""
    parts = (
        function(*same) if isinstance(same[0], Tensor) else combine(function, *same)
        for same in zip(*batches, strict=True)
    )
    return type(batches[0])(*parts)


def take(batch: Batch, index: Tensor) -> Batch:
    """The rows of a batch at these indices."""
    return combine(lambda part: part.index_select(0, index), batch)


def put(batch: Batch, index: Tensor, other: Batch) -> Batch:
    """A copy of a batch, with the rows at these indices replaced by `other`."""
    return combine(lambda old, new: old.index_copy(0, index, new), batch, other)


def renew(batch: Batch, replaced: Tensor, fresh: Batch) -> Batch:
    """With the rows of `fresh` where `replaced` [B]. Counting those would stall a device.

    If `fresh` has fewer rows, each serves as many neighbours.
    """
    each, both = torch.arange(len(replaced)), join(batch, fresh)
    n_fresh = len(both[-1]) - len(each)
    return take(both, torch.where(replaced, len(each) + each * n_fresh // len(each), each))


def join(*batches: Batch) -> Batch:
    return combine(lambda *parts: torch.cat(parts), *batches)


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
        hidden = self.body(at.belief)
        advantage = self.advantage(hidden) + self.table.index_select(0, at.cell)
        advantage = advantage - (at.practice * advantage).sum(-1, keepdim=True)
        return torch.addcmul(self.centre, self.value(hidden) + advantage, self.scale)
