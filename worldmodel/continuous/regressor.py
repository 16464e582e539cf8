"""A linear model, with an ensemble of small networks for what it misses."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodel.continuous.linear import Sums, sparse
from worldmodel.dynamics.ensemble import Layer
from worldmodel.logs.batches import CHUNK_ROWS

MOST_ROWS = 60_000
WIDEST, LEAST_NOISE = 6.0, 2e-3


class Scaling(nn.Module):
    """Standardises rows. A column that never varied, or is not `used`, becomes zero."""

    centre: Tensor
    gain: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("gain", torch.ones(size))

    def adapt(self, rows: Tensor, used: Tensor | bool = True) -> "Scaling":
        spread = rows.std(0, correction=0)
        self.centre.copy_(rows.mean(0))
        self.gain.copy_(torch.where((spread > 1e-5) & used, 1 / spread, 0.0))
        return self

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.centre) * self.gain


class Guess(NamedTuple):
    """[M, B, O] each."""

    mean: Tensor
    """Of a number. For a share, its logit."""
    noise: Tensor


class Regressor(nn.Module):
    """Predicts numbers, each with its noise, and then `shares`, which are 0 or 1.

    The networks see clipped inputs, so far from the logs only the linear part goes on.
    """

    weight: Tensor
    """[M, F + 1, O] Each member's draw of the linear part."""
    unit: Tensor
    """[O] The size of the linear part's errors."""

    def __init__(self, inputs: int, numbers: int, shares: int, width: int, members: int) -> None:
        super().__init__()
        outputs, self.numbers, self.members = numbers + shares, numbers, members
        self.scaling = Scaling(inputs)
        self.first, self.second = Layer(members, inputs, width), Layer(members, width, width)
        self.last = Layer(members, width, 2 * outputs)
        nn.init.zeros_(self.last.weight)
        self.register_buffer("weight", torch.zeros(members, inputs + 1, outputs))
        self.register_buffer("unit", torch.ones(outputs))

    @torch.no_grad()
    def adapt(self, inputs: Tensor, targets: Tensor, used: Tensor | bool = True) -> Tensor:
        """Fit the linear part to rows [N, F] and [N, O]. Returns a draw of its error for each
        member, to add once the networks, which would undo it, are trained."""
        some, n = torch.randperm(len(inputs))[:MOST_ROWS], self.numbers
        self.scaling.adapt(inputs, used)
        self.weight[:, -1, n:] = targets[:, n:].nanmean(0).nan_to_num().logit(1e-6)
        doubt = torch.zeros_like(self.weight)
        if n:
            size = targets[some, :n].square().nanmean(0).sqrt().nan_to_num().clamp(min=1e-12)
            found = sparse(Sums.of(self.scaling(inputs[some]), targets[some, :n] / size))
            self.weight[..., :n] = found.mean.T.float() * size
            self.unit[:n] = found.noise.sqrt().float() * size
            doubt[..., :n] = found.deviations(self.members) * size
        return doubt - doubt.mean(0)

    def forward(self, inputs: Tensor) -> Guess:
        """For rows [B, F] that the members share, or [M, B, F]."""
        x = self.scaling(inputs).expand(self.members, -1, -1)
        hidden = F.silu(self.second(F.silu(self.first(x.clamp(-WIDEST, WIDEST)))))
        correction, log_noise = self.last(hidden).chunk(2, -1)
        linear = torch.baddbmm(self.weight[:, -1:], x, self.weight[:, :-1])
        mean = torch.addcmul(linear, correction, self.unit)
        return Guess(mean, self.unit * (LEAST_NOISE + log_noise.clamp(max=3).exp()))

    def losses(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """[M, B, O] The negative log-likelihood, which is zero for a NaN target.

        The gradient of a sure prediction is scaled back (Seitzer et al., 2022), or the hard ones
        would be written off as noise.
        """
        (mean, noise), y, n = self(inputs), targets.nan_to_num(), self.numbers
        relative = noise / self.unit
        number = ((mean - y) / noise).square() / 2 + relative.log()
        if self.training:
            number = number * relative.detach()
        share = F.binary_cross_entropy_with_logits(
            mean[..., n:], y[..., n:].expand_as(mean[..., n:]), reduction="none"
        )
        return torch.cat([number[..., :n], share], -1) * targets.isfinite()

    def expected(self, inputs: Tensor) -> Tensor:
        """[B, O] The members' mean. A share is a probability."""
        mean = self(inputs).mean.mean(0)
        return torch.cat([mean[:, : self.numbers], mean[:, self.numbers :].sigmoid()], -1)

    @torch.no_grad()
    def errors(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """[N, O] What the mean leaves unexplained."""
        return targets - torch.cat([self.expected(part) for part in inputs.split(CHUNK_ROWS)])
