"""Bayesian linear regression from sums of products, for outputs that each have their own gaps."""

from typing import NamedTuple

import torch
from torch import Tensor

FLAT = 1e-6
"""The prior precision, for each row, that stands for no prior at all."""
ROUNDS, MOST_WORK = 25, 2e9
CHUNK_ROWS = 16_384


class Sums(NamedTuple):
    """For O outputs and F inputs, of which the last is the constant 1."""

    gram: Tensor
    """[O, F, F]"""
    cross: Tensor
    """[O, F]"""
    square: Tensor
    rows: Tensor

    @classmethod
    def of(cls, inputs: Tensor, targets: Tensor) -> "Sums":
        """From rows [N, F - 1] and [N, O]. A NaN target is left out."""
        known, y = targets.isfinite(), targets.nan_to_num().double()
        keys = [column.tobytes() for column in known.T.numpy(force=True)]
        patterns = {key: known[:, i] for i, key in enumerate(keys)}
        size = inputs.shape[1] + 1
        grams = {key: torch.zeros(size, size, dtype=torch.float64) for key in patterns}
        cross = torch.zeros(len(keys), size, dtype=torch.float64)
        for rows in torch.arange(len(y)).split(CHUNK_ROWS):
            x = torch.nn.functional.pad(inputs[rows].double(), (0, 1), value=1.0)
            cross += y[rows].T @ x
            for key, pattern in patterns.items():
                grams[key] += (own := x[pattern[rows]]).T @ own
        gram = torch.stack([grams[key] for key in keys])
        return cls(gram, cross, y.square().sum(0), known.sum(0).double())

    def among(self, kept: Tensor) -> "Sums":
        """With only these inputs [F - 1], and the constant."""
        kept = torch.cat([kept, kept.new_ones(1)])
        return self._replace(gram=self.gram[:, kept][:, :, kept], cross=self.cross[:, kept])


class Posterior(NamedTuple):
    mean: Tensor
    """[O, F]"""
    root: Tensor
    """[O, F, F] The Cholesky factor of the precision, in units of the noise."""
    noise: Tensor
    """[O] The variance of what is left."""

    def deviations(self, n: int) -> Tensor:
        """[n, F, O] Draws less the mean."""
        luck = torch.randn(*self.mean.shape, n, dtype=torch.float64)
        drawn = torch.linalg.solve_triangular(self.root.mT, luck, upper=True)
        return (drawn * self.noise.sqrt()[:, None, None]).permute(2, 1, 0).float()

    @property
    def variance(self) -> Tensor:
        """[O, F]"""
        return torch.cholesky_inverse(self.root).diagonal(dim1=1, dim2=2) * self.noise[:, None]


def solve(sums: Sums, precision: Tensor | None = None) -> Posterior:
    """Least squares, or ridge regression with a precision [O, F] on each weight."""
    flat = (FLAT * sums.rows.clamp(min=1))[:, None].expand_as(sums.cross)
    root = torch.linalg.cholesky(
        sums.gram + (flat if precision is None else flat + precision).diag_embed()
    )
    mean = torch.cholesky_solve(sums.cross[..., None], root)[..., 0]
    fitted = (mean * (2 * sums.cross - (sums.gram @ mean[..., None])[..., 0])).sum(-1)
    used = (sums.gram.diagonal(dim1=1, dim2=2) > 0).sum(-1) * (precision is None)
    noise = (sums.square - fitted).clamp(min=0) / (sums.rows - used).clamp(min=1)
    return Posterior(mean, root, noise + 1e-10)


def sparse(sums: Sums) -> Posterior:
    """Automatic relevance determination (MacKay, 1992): each weight has its own prior, set by the
    evidence. Lags inside a dead time so come to nothing. Wide logs get fewer rounds."""
    precision = torch.ones_like(sums.cross)
    for _ in range(int(min(ROUNDS, 2 + MOST_WORK / sums.gram.numel() / sums.gram.shape[-1]))):
        found = solve(sums, precision)
        settled = (1 - precision * found.variance / found.noise[:, None]).clamp(min=1e-6)
        noise = found.noise * sums.rows / (sums.rows - settled.sum(-1)).clamp(min=1)
        precision = (settled * noise[:, None] / (found.mean.square() + 1e-20)).clamp(1e-8, 1e9)
    return solve(sums, precision)
