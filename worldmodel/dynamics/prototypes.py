"""Typical rows of the training logs, found by k-means."""

import torch
from torch import Tensor, nn

from worldmodel.devices import can_look
from worldmodel.dynamics.layout import Layout, Row
from worldmodel.logs.features import Feature
from worldmodel.memo import Memo
from worldmodel.networks import in_chunks


class Prototypes(nn.Module):
    """K rows that divide the observations into cells."""

    rows: Tensor
    """[K, inputs]"""

    def __init__(self, features: list[Feature], n: int) -> None:
        super().__init__()
        self.layout = Layout(features)
        self.register_buffer("rows", torch.zeros(n, self.layout.n_inputs))
        self.memo = Memo[Tensor]()

    def nearest(self, filled: Row) -> Tensor:
        """[B] The cell of each row."""
        lengths = self.memo(lambda: self.rows.square().sum(-1), self.rows)
        return nearest(self.layout.inputs(self.layout.own(filled)), self.rows, lengths)


def nearest(points: Tensor, centres: Tensor, lengths: Tensor | None = None) -> Tensor:
    """The index of the closest of centres [K, D] to each of points [N, D].

    `lengths` [K] are the centres' squared ones, if known.
    """
    lengths = centres.square().sum(-1) if lengths is None else lengths

    def closest(chunk: Tensor) -> Tensor:
        distances = torch.addmm(lengths, chunk, centres.T, alpha=-2)
        if can_look(distances):  # NumPy's is ten times as fast.
            return torch.from_numpy(distances.numpy().argmin(-1))
        return distances.argmin(-1)

    with torch.autocast(points.device.type, enabled=False):
        return in_chunks(closest, points.detach(), 512)


def find_prototypes(points: Tensor, most: int, iterations: int = 8) -> Tensor:
    """At most `most` centres for points [N, D]: the distinct points themselves, if so few."""
    # A random projection tells rows apart much faster than sorting them whole.
    keys = (points.double() * torch.randn(points.shape[1], dtype=torch.float64)).sum(-1)
    _, inverse, counts = keys.unique(return_inverse=True, return_counts=True)
    example = torch.zeros_like(counts).scatter_reduce(0, inverse, torch.arange(len(points)), "amax")
    distinct, weight = points[example], counts.float()
    if len(distinct) <= most:
        return distinct
    centres = distinct[torch.multinomial(weight, most)]
    for _ in range(iterations):
        owner = nearest(distinct, centres)
        mass = owner.bincount(weight, minlength=most)[:, None]
        total = torch.zeros_like(centres).index_add(0, owner, distinct * weight[:, None])
        centres = torch.where(mass > 0, total / mass, centres)
    return centres
