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

from worldmodel.draws import quantile
from worldmodel.dynamics.layout import Layout, Row
from worldmodel.dynamics.prototypes import nearest
from worldmodel.logs.features import CLIP, Feature
from worldmodel.memo import Memo
from worldmodel.networks import zeroed

NO_SPREAD = 1e-4
"""A column that varies less than this around the prototypes is fixed by them."""


class Columns(NamedTuple):
    """Each column's distribution around one prototype."""

    mean: Tensor
    """[B, continuous slots]"""
    std: Tensor
    log_codes: Tensor
    """[most codes, coded columns, B] Log-probabilities. Short axes are slow as last ones."""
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
    """[most codes, coded columns] The slot of each code, or -1."""
    origin: Tensor
    """[V] Each slot's place among the continuous ones, followed by all of `coded`."""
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
        coded = torch.where(codes < sizes[:, None], first + codes, -1).T.contiguous()
        self.register_buffer("coded", coded, persistent=False)
        origin = torch.cat([self.continuous, coded.flatten()]).argsort()[-layout.n_slots :]
        self.register_buffer("origin", origin, persistent=False)
        self.memo = Memo[Tensor]()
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

        def keys() -> Tensor:
            squashed = self.prototypes.clamp(-3, 3)
            shared = self.shared_keys(torch.cat([squashed, squashed.square() / 3], dim=-1))
            return shared + self.own.weight

        sources = self.prototypes, self.shared_keys.weight, self.own.weight
        return F.linear(hidden, self.memo(keys, *sources), self.own.bias)

    def _numbers(self, slots: Tensor) -> Tensor:
        """The continuous ones of slots [..., V]."""
        return slots[..., self.continuous] if self.layout.has_codes else slots

    def _codes(self, slots: Tensor) -> Tensor:
        """[most codes, coded columns, B] The others of slots [B, V]. Padding repeats the first."""
        return F.embedding(self.coded.clamp(min=0), slots.T.contiguous())

    def columns(self, hidden: Tensor, known: Tensor, prototype: Tensor) -> Columns:
        layout, n_gaps = self.layout, len(self.layout.gaps)
        mixed = F.silu(self.mix(hidden) + self.around(prototype))
        sizes = [layout.n_slots, n_gaps, layout.n_slots, len(self.continuous)]
        shift, gap_shift, keep, log_scale = self.output(mixed).float().split(sizes, -1)
        centre, fresh = prototype.split(sizes[:2], dim=-1)
        mean, std, log_codes = log_scale, log_scale, known.new_zeros(1, 0, len(known))
        if len(self.continuous):
            spread = self.spread[: layout.n_slots]
            departure = torch.addcmul(spread * shift, keep + 0.5, known - centre)
            mean = self._numbers(torch.addcmul(centre, departure, (spread > NO_SPREAD).float()))
            std = self._numbers(spread) * (0.01 + F.softplus(log_scale + 0.5))
        if layout.has_codes:
            scores = torch.addcmul((centre.clamp(min=0) + 1e-4).log() + shift, keep, known)
            # Neighbouring levels of a scale share evidence, through a slope and a curvature.
            trend = self.trend @ torch.cat([layout.scales, layout.scales.square() / 2], 1).T
            padding = (self.coded < 0)[..., None] * -1e4
            log_codes = (self._codes(scores + mixed @ trend) + padding).log_softmax(0)
        return Columns(mean, std, log_codes, fresh.logit(1e-3) + gap_shift if n_gaps else fresh)

    def around_row(self, hidden: Tensor, known: Tensor, row: Row) -> Fit:
        layout = self.layout
        owner = nearest(layout.inputs(layout.update(known, row)), self.prototypes)
        columns = self.columns(hidden, known, self.prototypes.index_select(0, owner))
        measured = row.measured
        if layout.has_codes:
            measured = measured[:, layout.column[self.continuous]]
        counted = measured * (self.spread[self.continuous] > NO_SPREAD).float()
        columns = columns._replace(std=columns.std + NO_SPREAD / 100)
        return Fit(
            owner, columns, (self._numbers(row.values) - columns.mean) / columns.std, counted
        )

    def loss(self, hidden: Tensor, logits: Tensor, known: Tensor, row: Row) -> Tensor:
        """[B] Negative log-likelihood of the next row. Values that are missing do not count."""
        owner, columns, error, counted = self.around_row(hidden, known, row)
        layout, emphasis = self.layout, self.emphasis[self.layout.column]
        loss = F.cross_entropy(logits, owner, reduction="none")
        if len(self.continuous):
            # Gaussian to three deviations, then Laplace, so that an outlier cannot rule a batch.
            gaussian = F.huber_loss(error, torch.zeros_like(error), reduction="none", delta=3.0)
            numbers = (gaussian + columns.std.log()) * counted
            # The gradient of a well-predicted column grows as 1 / std, and would drown out the
            # reward in the shared layers. It is scaled back (Seitzer et al., 2022).
            weight = columns.std.detach() / self.spread[self.continuous].clamp(min=NO_SPREAD)
            weight = weight.clamp(max=1) / len(self.continuous) ** 0.5
            numbers = torch.lerp(numbers.detach(), numbers, weight)
            loss = loss + (numbers * emphasis[self.continuous]).sum(-1)
        if layout.has_codes:
            weight = (emphasis[self.coded] * (self.coded >= 0))[..., None]
            loss = loss - (weight * self._codes(row.values) * columns.log_codes).sum((0, 1))
        if len(layout.gaps):
            gaps = F.binary_cross_entropy_with_logits(
                columns.measured_logit, row.measured[:, layout.gaps], reduction="none"
            )
            loss = loss + (gaps * self.emphasis[layout.gaps]).sum(-1)
        return loss

    def luck(self, n: int, generator: torch.Generator | None = None) -> Luck:
        return Luck(
            torch.rand(n, generator=generator),
            torch.randn(n, len(self.continuous), generator=generator) @ self.mixing.T,
            torch.rand(n, self.coded.shape[1], generator=generator),
            torch.rand(n, len(self.layout.gaps), generator=generator),
        )

    def draw(self, hidden: Tensor, shares: Tensor, known: Tensor, luck: Luck) -> tuple[Row, Tensor]:
        """Sampled rows, and the prototype [B] of each, given the prototypes' shares [B, K].

        Numbers are reparameterised. Choices pass gradients straight through.
        """
        layout, drawn_prototype = self.layout, quantile(shares, luck.prototype)
        prototype = self.prototypes.index_select(0, drawn_prototype)
        if shares.requires_grad:
            prototype = _straight_through(prototype, shares @ self.prototypes)
        columns = self.columns(hidden, known, prototype)
        values = torch.addcmul(columns.mean, columns.std, luck.numbers).clamp(-CLIP, CLIP)
        if layout.has_codes:
            chances = columns.log_codes.softmax(0)
            total = chances.detach().cumsum(0)
            reached = (total > luck.codes.T * total[-1]).float()
            drawn = _straight_through(reached.diff(dim=0, prepend=0 * reached[:1]), chances)
            values = torch.cat([values.T, drawn.flatten(0, 1)]).index_select(0, self.origin).T
        measured = known.new_ones(len(known), layout.n_columns)
        if len(layout.gaps):
            chance = columns.measured_logit.sigmoid()
            measured[:, layout.gaps] = _straight_through((luck.gaps < chance).float(), chance)
        return Row(values.contiguous(), measured), drawn_prototype


def _straight_through(drawn: Tensor, expected: Tensor) -> Tensor:
    """The drawn value, with the gradient of its expectation (Bengio et al., 2013)."""
    return drawn + (expected - expected.detach()) if expected.requires_grad else drawn
