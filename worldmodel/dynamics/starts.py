"""How episodes begin: a mixture over first rows, so that a simulator needs no logs to start."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodel.draws import sample
from worldmodel.dynamics.layout import Layout, Row
from worldmodel.dynamics.prototypes import find_prototypes, nearest
from worldmodel.logs.episodes import Episodes
from worldmodel.logs.features import CLIP
from worldmodel.logs.schema import Schema

MOST_CLUSTERS, ROWS_PER_CLUSTER, MOST_EPISODES = 1024, 10, 50_000


class Starts(nn.Module):
    """Within each of K clusters, the columns and the action already running are independent."""

    share: Tensor
    """[K]"""
    mean: Tensor
    """[K, V] For a coded column, the share of each code."""
    std: Tensor
    measured: Tensor
    """[K, F]"""
    earlier: Tensor
    """[K, 1 + A] The first entry is for none."""

    def __init__(self, schema: Schema, n: int) -> None:
        super().__init__()
        self.layout = layout = Layout(schema.features)
        self.register_buffer("share", torch.zeros(n))
        for name in ("mean", "std"):
            self.register_buffer(name, torch.zeros(n, layout.n_slots))
        self.register_buffer("measured", torch.zeros(n, layout.n_columns))
        self.register_buffer("earlier", torch.zeros(n, 1 + schema.n_actions))

    @staticmethod
    def size_for(train: Episodes) -> int:
        return min(MOST_CLUSTERS, max(1, len(train) // ROWS_PER_CLUSTER))

    @torch.no_grad()
    def adapt(self, train: Episodes) -> None:
        layout = self.layout
        if len(train) > MOST_EPISODES:
            train = train.select(torch.randperm(len(train))[:MOST_EPISODES])
        row = layout.expand(train.obs[train.first_rows])
        points, present = layout.inputs(row), row.measured[:, layout.column]
        owner = nearest(points, find_prototypes(points, len(self.share)))

        def total(values: Tensor) -> Tensor:
            return values.new_zeros(len(self.share), values.shape[1]).index_add(0, owner, values)

        count = total(present).clamp(min=1)
        self.share.copy_(owner.bincount(minlength=len(self.share)))
        self.mean.copy_(total(row.values) / count)
        self.std.copy_((total((row.values - self.mean[owner]).square() * present) / count).sqrt())
        self.measured.copy_(total(row.measured) / self.share.clamp(min=1)[:, None])
        self.earlier.copy_(total(F.one_hot(train.earlier_action + 1, len(self.earlier.T)).float()))

    def draw(self, n: int, generator: torch.Generator | None) -> tuple[Tensor, Row]:
        """n actions that were already running, and the first rows."""
        layout, cluster = self.layout, sample(self.share.expand(n, -1), generator)
        mean = self.mean[cluster]
        numbers = mean + self.std[cluster] * torch.randn(mean.shape, generator=generator)
        # Of each column's codes, the first to ring in a race of exponential clocks.
        speed = mean / torch.empty(mean.shape).exponential_(generator=generator)
        column = layout.column.expand(n, -1)
        fastest = speed.new_zeros(n, layout.n_columns).scatter_reduce(1, column, speed, "amax")
        values = torch.where(
            layout.code < 0, numbers.clamp(-CLIP, CLIP), speed == fastest.gather(1, column)
        )
        chance = self.measured[cluster]
        measured = (torch.rand(chance.shape, generator=generator) < chance).float()
        row = Row(values * measured[:, layout.column], measured)
        return sample(self.earlier[cluster], generator) - 1, row
