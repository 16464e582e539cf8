"""The distribution of the next observation, given that the episode goes on.

A row is drawn in two moves: first one of K prototype rows, then each column's departure from it
and whether it is measured. The first move makes the distribution multimodal and ties the columns
together, at the cost of one softmax. A logged row belongs to its nearest prototype, so the loss
is an upper bound on the mixture's negative log-likelihood.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodel.dynamics.layout import Layout, Row
from worldmodel.dynamics.prototypes import nearest
from worldmodel.logs.schema import CLIP, Feature
from worldmodel.networks import quantile, zeroed

NO_SPREAD = 1e-4
"""A column that varies less than this around the prototypes is fixed by them."""


class Columns(NamedTuple):
    """Each column's distribution around one prototype."""

    mean: Tensor
    """[B, continuous slots]"""
    std: Tensor
    log_codes: Tensor
    """[B, coded columns, most codes] Log-probabilities."""
    measured_logit: Tensor
    """[B, columns with gaps]"""


class Fit(NamedTuple):
    """How B logged rows lie around their prototypes."""

    owner: Tensor
    columns: Columns
    error: Tensor
    """[B, continuous slots] In predicted standard deviations."""
    counted: Tensor
    """[B, continuous slots] 1 where the value is measured, and not fixed by the prototype."""


class Luck(NamedTuple):
    """The random numbers behind B drawn rows. Rollouts that share them differ only by cause."""

    prototype: Tensor
    numbers: Tensor
    codes: Tensor
    gaps: Tensor


class ObservationHead(nn.Module):
    prototypes: Tensor
    """[K, inputs]"""
    spread: Tensor
    """[inputs] Root mean square distance of training rows from their prototype."""
    continuous: Tensor
    mixing: Tensor
    """[continuous slots, the same] A square root of the correlation of the columns' noise."""
    coded: Tensor
    """[coded columns, most codes] The slot of each code, or -1."""
    emphasis: Tensor
    """[columns] The weight of each in the loss."""

    def __init__(self, features: list[Feature], width: int, n_prototypes: int) -> None:
        super().__init__()
        self.layout = layout = Layout(features)
        self.register_buffer("prototypes", torch.zeros(n_prototypes, layout.n_inputs))
        self.register_buffer("spread", torch.ones(layout.n_inputs))
        self.register_buffer("continuous", (layout.code < 0).nonzero()[:, 0], persistent=False)
        self.register_buffer("mixing", torch.eye(len(self.continuous)))
        first = (layout.code == 0).nonzero()
        sizes = torch.tensor([f.n_codes for f in features if f.n_codes], dtype=torch.long)
        codes = torch.arange(max(1, *(f.n_codes for f in features)))
        coded = torch.where(codes < sizes[:, None], first + codes, -1)
        self.register_buffer("coded", coded, persistent=False)
        self.register_buffer("emphasis", torch.ones(layout.n_columns), persistent=False)

        # A prototype's score is mostly a function of its values, so that like rows share evidence.
        self.shared_keys = zeroed(nn.Linear(2 * layout.n_inputs, width, bias=False))
        self.own = zeroed(nn.Linear(width, n_prototypes))
        self.around = nn.Linear(layout.n_inputs, width)
        self.mix = nn.Linear(width, width)
        self.output = zeroed(
            nn.Linear(width, layout.n_inputs + layout.n_slots + len(self.continuous))
        )
        self.trend = nn.Parameter(torch.zeros(width, 2 * layout.scales.shape[1]))

    @torch.no_grad()
    def adapt(self, prototypes: Tensor, rows: Tensor) -> None:
        """Take the prototypes of these training rows [N, inputs], and start from their shares."""
        owner = nearest(rows, prototypes)
        self.prototypes.copy_(prototypes)
        self.spread.copy_((rows - prototypes[owner]).square().mean(0).sqrt())
        self.own.bias.copy_(owner.bincount(minlength=len(prototypes)).log1p())

    def logits(self, hidden: Tensor) -> Tensor:
        """[B, K] Scores of the prototypes."""
        squashed = self.prototypes.clamp(-3, 3)
        keys = self.shared_keys(torch.cat([squashed, squashed.square() / 3], dim=-1))
        return F.linear(hidden, keys + self.own.weight, self.own.bias)

    def columns(self, hidden: Tensor, known: Tensor, prototype: Tensor) -> Columns:
        layout, continuous = self.layout, self.continuous
        mixed = F.silu(self.mix(hidden) + self.around(prototype))
        output = self.output(mixed)
        shift, gap_shift, keep, log_scale = output.split(
            [layout.n_slots, layout.n_inputs - layout.n_slots, layout.n_slots, len(continuous)], -1
        )
        centre, fresh = prototype.split([layout.n_slots, gap_shift.shape[1]], dim=-1)

        spread = self.spread[continuous]
        towards_known = (keep[:, continuous] + 0.5) * (known - centre)[:, continuous]
        departure = (spread * shift[:, continuous] + towards_known) * (spread > NO_SPREAD)
        std = spread * (0.01 + F.softplus(log_scale + 0.5))

        scores = (centre.clamp(min=0) + 1e-4).log() + shift + keep * known
        # Neighbouring levels of a scale share evidence, through a slope and a curvature.
        scores = (
            scores
            + mixed @ self.trend @ torch.cat([layout.scales, layout.scales.square() / 2], 1).T
        )
        log_codes = scores[:, self.coded].masked_fill(self.coded < 0, -1e4).log_softmax(-1)
        measured_logit = fresh.logit(1e-3) + gap_shift
        return Columns(centre[:, continuous] + departure, std, log_codes, measured_logit)

    def around_row(self, hidden: Tensor, known: Tensor, row: Row) -> Fit:
        owner = nearest(self.layout.inputs(self.layout.update(known, row)), self.prototypes)
        columns = self.columns(hidden, known, self.prototypes[owner])

        spread = self.spread[self.continuous]
        counted = row.measured[:, self.layout.column[self.continuous]] * (spread > NO_SPREAD)
        columns = columns._replace(std=columns.std + NO_SPREAD / 100)
        error = (row.values[:, self.continuous] - columns.mean) / columns.std
        return Fit(owner, columns, error, counted)

    def loss(self, hidden: Tensor, logits: Tensor, known: Tensor, row: Row) -> Tensor:
        """[B] Negative log-likelihood of the next row. Values that are missing do not count."""
        owner, columns, error, counted = self.around_row(hidden, known, row)
        # Gaussian out to three deviations, then Laplace, so that an outlier cannot rule a batch.
        gaussian = F.huber_loss(error, torch.zeros_like(error), reduction="none", delta=3.0)
        codes = row.values[:, self.coded] * (self.coded >= 0)
        gaps = F.binary_cross_entropy_with_logits(
            columns.measured_logit, row.measured[:, self.layout.gaps], reduction="none"
        )
        numbers = (gaussian + columns.std.log()) * counted
        # The gradient of a well-predicted column grows as 1 / std, and would drown out the reward
        # in the shared layers. It is scaled back (Seitzer et al., 2022); the value is unchanged.
        weight = (
            (columns.std / self.spread[self.continuous].clamp(min=NO_SPREAD)).detach().clamp(max=1)
        )
        weight = weight / max(1, len(self.continuous)) ** 0.5
        emphasis = self.emphasis[self.layout.column]
        return (
            F.cross_entropy(logits, owner, reduction="none")
            + torch.lerp(numbers.detach(), numbers, weight) @ emphasis[self.continuous]
            - (codes * columns.log_codes).sum(-1) @ emphasis[self.coded[:, 0]]
            + gaps @ self.emphasis[self.layout.gaps]
        )

    def luck(self, n: int, generator: torch.Generator | None = None) -> Luck:
        return Luck(
            torch.rand(n, generator=generator),
            torch.randn(n, len(self.continuous), generator=generator) @ self.mixing.T,
            torch.rand(n, len(self.coded), generator=generator),
            torch.rand(n, self.layout.n_inputs - self.layout.n_slots, generator=generator),
        )

    def draw(self, hidden: Tensor, shares: Tensor, known: Tensor, luck: Luck) -> tuple[Row, Tensor]:
        """Sampled rows, and the prototype [B] of each, given the prototypes' shares [B, K].

        Numbers are reparameterised. Choices pass gradients straight through.
        """
        layout, drawn_prototype = self.layout, quantile(shares, luck.prototype)
        prototype = self.prototypes[drawn_prototype]
        if shares.requires_grad:
            prototype = _straight_through(prototype, shares @ self.prototypes)
        columns = self.columns(hidden, known, prototype)

        chances = columns.log_codes.exp()
        drawn = F.one_hot(quantile(chances, luck.codes), chances.shape[-1])
        real = self.coded >= 0
        values = known.new_zeros(known.shape)
        values[:, self.continuous] = (columns.mean + columns.std * luck.numbers).clamp(-CLIP, CLIP)
        values[:, self.coded[real]] = _straight_through(drawn, chances)[:, real]

        chance = columns.measured_logit.sigmoid()
        measured = known.new_ones(len(known), layout.n_columns)
        measured[:, layout.gaps] = _straight_through(luck.gaps < chance, chance)
        return Row(values, measured), drawn_prototype


def _straight_through(drawn: Tensor, expected: Tensor) -> Tensor:
    """The drawn value, with the gradient of its expectation (Bengio et al., 2013)."""
    return drawn + (expected - expected.detach())
