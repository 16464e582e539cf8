"""The held-out stretches over which value is counted, and the blocks that are resampled."""

from typing import NamedTuple

import torch
from torch import Tensor

from evaluation.spans import Spans
from worldmodel.continuous.model import ContinuousModel
from worldmodel.continuous.recording import Recording


class Stretches(NamedTuple):
    """Episodes up to their horizon, or a series in windows that do not overlap."""

    spans: Spans
    """W stretches, each up to where it ends, is cut, or meets a missing action."""
    rows: Tensor
    """[N]"""
    inside: Tensor
    """[N] False for the one step of a stretch whose first action is missing."""
    left: Tensor
    """[N] The steps that still count at each."""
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
        missing = torch.cat([(~logs.acted).nonzero()[:, 0], torch.tensor([logs.n_rows])])
        unbroken = missing[torch.searchsorted(missing, starts)] - starts
        count = unbroken.minimum(logs.left[starts] + 1).clamp(max=steps)
        spans = Spans(count.clamp(min=1))
        rows, inside = starts[spans.episode] + spans.step, count[spans.episode] > 0
        is_cut = (count < steps) & ~spans.last(logs.ends[rows] & inside)
        group = logs.group[starts]
        if model.schema.series:
            group = torch.arange(len(starts)) // block_length(spans.total(reward[rows] * inside))
        return cls(spans, rows, inside, steps - spans.step, is_cut, group)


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
