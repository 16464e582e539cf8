"""The held-out stretches over which value is counted, and the blocks that are resampled."""

from typing import NamedTuple

import torch
from torch import Tensor

from worldmodel.continuous.model import ContinuousModel
from worldmodel.continuous.recording import Recording


class Stretches(NamedTuple):
    """Episodes up to their horizon, or a series in windows that do not overlap."""

    rows: Tensor
    """[W, T]"""
    inside: Tensor
    """[W, T] True on the decisions before a stretch ends, is cut, or meets a missing action."""
    left: Tensor
    """[W, T] The steps that still count at each."""
    is_cut: Tensor
    """[W] True if steps that count were not logged."""
    group: Tensor
    """[W]"""

    @classmethod
    def of(cls, model: ContinuousModel, logs: Recording, reward: Tensor) -> "Stretches":
        steps, starts = model.sizes.reach.longest, model.starts_in(logs)
        if model.schema.series:
            # Counted back from each break, so that only the warm-up is left over.
            # A run that is shorter than a window makes one that is cut.
            length, is_first = logs.left[starts] + 1, starts.diff(prepend=starts[:1] - 2) > 1
            starts = starts[(length % steps == 0) | is_first & (length < steps)]
            starts = starts if len(starts) else model.starts_in(logs)[:1]
        rows, inside = logs.ahead(starts, min(steps, int(logs.left[starts].max()) + 1))
        inside = inside & logs.acted[rows].cummin(1).values
        is_cut = (inside.sum(1) < steps) & ~(logs.ends[rows] & inside).any(1)
        group = logs.group[starts]
        if model.schema.series:
            group = torch.arange(len(starts)) // block_length((reward[rows] * inside).sum(1))
        left = (steps - torch.arange(rows.shape[1])).expand_as(rows)
        return cls(rows, inside, left, is_cut, group)


def block_length(returns: Tensor) -> int:
    """Windows in a block, which grows with the span over which their returns [W] are correlated.

    The autocorrelations are summed up to the first that is not positive.
    """
    centred = returns.double() - returns.mean()
    power = torch.fft.rfft(centred, 2 * len(centred)).abs().square()
    covariance = torch.fft.irfft(power)[: len(centred)]
    correlation = (covariance[1:] / covariance[0]).nan_to_num()
    span = 1 + 2 * (correlation * (correlation > 0).cummin(0).values).sum()
    return max(1, round(3 * float(span - 1 / span) / 2))
