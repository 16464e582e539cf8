"""Three scores of how well the logs support each action at a point. Higher is better supported.

Each is fitted to points [N, D] with their actions [N], and maps points [B, D] to scores [B, A].
None keeps more than a fixed number of points, so a query takes the same time for any logs.
"""

import math
from itertools import combinations_with_replacement

import torch
from torch import Tensor, nn

from worldmodel.dynamics.prototypes import find_prototypes, nearest
from worldmodel.memo import Memo

MOST_CENTRES, ROWS_TO_CLUSTER = 1024, 100_000
MOST_MONOMIALS, MOST_COEFFICIENTS = 130, 500_000
ROWS_TO_ENCLOSE, ROUNDS = 5000, 100


def squared_distances(points: Tensor, centres: Tensor) -> Tensor:
    """[B, K]"""
    lengths = points.square().sum(-1, keepdim=True) + centres.square().sum(-1)
    return lengths.addmm_(points, centres.T, alpha=-2).clamp_(min=0)


def _cluster(points: Tensor, action: Tensor, n_actions: int) -> tuple[Tensor, Tensor]:
    """Centres [K, D], and how often each action was taken nearest to each [K, A]."""
    some = points[torch.randperm(len(points))[:ROWS_TO_CLUSTER]]
    centres = find_prototypes(some, MOST_CENTRES, iterations=4)
    pair = nearest(points, centres) * n_actions + action
    counts = pair.bincount(minlength=len(centres) * n_actions).view(-1, n_actions).float()
    return centres[counts.any(1)], counts[counts.any(1)]


class Score(nn.Module):
    """Its buffers are all that it needs, and so all that is saved."""

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name, values in buffers.items():
            self.register_buffer(name, values)
        self.memo = Memo[tuple[Tensor, ...]]()


class Density(Score):
    """The log of the mean of exp(-distance^2 / 2 bandwidth^2) over the steps with that action."""

    centres: Tensor
    shares: Tensor
    bandwidth: Tensor

    @classmethod
    def fit(
        cls, points: Tensor, action: Tensor, n_actions: int, bandwidth: float | None
    ) -> "Density":
        centres, counts = _cluster(points, action, n_actions)
        if bandwidth is None:
            # Scott's rule, unless that would leave gaps between neighbouring centres.
            gaps = squared_distances(centres, centres).fill_diagonal_(torch.inf).amin(1).sqrt()
            scott = len(points) ** (-1 / (points.shape[1] + 4))
            bandwidth = max(scott, float(gaps.nan_to_num(posinf=0).median()) / 2)
        return cls(centres=centres, shares=counts / len(points), bandwidth=torch.tensor(bandwidth))

    def forward(self, points: Tensor) -> Tensor:
        def terms() -> tuple[Tensor, Tensor, Tensor]:
            rate = -0.5 / math.log(2) / self.bandwidth**2  # Powers of 2 are the faster.
            return rate, rate * self.centres.square().sum(-1), -2 * rate * self.centres.T

        rate, offsets, slopes = self.memo(terms, self.centres, self.bandwidth)
        exponent = torch.addmm(offsets, points, slopes)
        top = exponent.detach().amax(-1, keepdim=True)
        # The floor keeps the products above the subnormal numbers, which are very slow.
        total = exponent.sub_(top).clamp_(min=-60 / math.log(2)).exp2_() @ self.shares
        return total.log() + math.log(2) * (top + rate * points.square().sum(-1, keepdim=True))


class Neighbours(Score):
    """Minus the distance to the k-th nearest step with that action.

    It is taken by way of the nearest centre, as if the two legs were at right angles.
    """

    centres: Tensor
    reach: Tensor
    """[K, A] The squared distance from each centre."""

    @classmethod
    def fit(cls, points: Tensor, action: Tensor, n_actions: int, k: int) -> "Neighbours":
        centres, counts = _cluster(points, action, n_actions)
        distances, order = squared_distances(centres, centres).sort(dim=1)
        distances = nn.functional.pad(distances, (0, 1), value=torch.inf)
        passed = [(column[order].cumsum(1) < k).sum(1) for column in counts.T]
        return cls(centres=centres, reach=distances.gather(1, torch.stack(passed, 1)))

    def forward(self, points: Tensor) -> Tensor:
        distance, centre = squared_distances(points, self.centres).min(-1)
        distance = distance + 1e-12 * distance.requires_grad  # The root has no slope at zero.
        return -(distance[:, None] + self.reach[centre]).sqrt()


class Polynomial(Score):
    """-log(e(x)' P e(x)), where e lists monomials and each action has a P (Yan et al., 2025).

    P gives the ellipsoid of least volume around the monomials of that action's steps, leaving out
    the outermost. It is found by Titterington's reweighting.
    """

    factors: Tensor
    """[M, degree] The coordinates whose product is each monomial. Coordinate 0 is the number 1."""
    roots: Tensor
    """[A, M, M] P is the product of a root's transpose with itself."""

    @staticmethod
    def fits(dimensions: int, degree: int, n_actions: int) -> bool:
        size = math.comb(dimensions + degree, degree)
        return size <= MOST_MONOMIALS and n_actions * size**2 <= MOST_COEFFICIENTS

    @classmethod
    def fit(
        cls, points: Tensor, action: Tensor, n_actions: int, degree: int, left_out: float
    ) -> "Polynomial":
        factors = torch.tensor([*combinations_with_replacement(range(1 + points.shape[1]), degree)])
        roots = []
        for own in (points[action == a] for a in range(n_actions)):
            monomials = _monomials(own[torch.randperm(len(own))[:ROWS_TO_ENCLOSE]], factors)
            inner = _leverage(monomials, _root(monomials, torch.ones(len(monomials)))).argsort()
            monomials = monomials[inner[: math.ceil((1 - left_out) * len(inner))]]
            weight = torch.ones(len(monomials), dtype=torch.float64)
            for _ in range(ROUNDS):
                weight = (weight * _leverage(monomials, _root(monomials, weight))).clamp(min=1e-12)
            roots.append(_root(monomials, weight))
        return cls(factors=factors, roots=torch.stack(roots))

    def forward(self, points: Tensor) -> Tensor:
        return -_leverage(_monomials(points, self.factors), self.roots).log().T.float()


def _monomials(points: Tensor, factors: Tensor) -> Tensor:
    return nn.functional.pad(points.double(), (1, 0), value=1.0)[:, factors].prod(-1)


def _root(monomials: Tensor, weight: Tensor) -> Tensor:
    """Of the inverse of the weighted moments. The ridge closes directions that no step took."""
    moments = (monomials.T * weight) @ monomials / weight.sum().clamp(min=1e-12)
    return torch.linalg.cholesky(moments + 1e-6 * torch.eye(len(moments))).inverse()


def _leverage(monomials: Tensor, root: Tensor) -> Tensor:
    """At the optimum it is at most 1 for every enclosed step."""
    return (monomials @ root.mT).square().mean(-1)


SCORES: dict[str, type[Score]] = {
    "density": Density,
    "neighbours": Neighbours,
    "polynomial": Polynomial,
}
