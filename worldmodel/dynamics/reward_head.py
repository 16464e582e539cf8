"""Whether a step ends the episode, and what it pays in either case."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodel.logs.episodes import Episodes
from worldmodel.networks import zeroed


class RewardLogits(NamedTuple):
    end: Tensor
    """[B]"""
    terms: Tensor
    """[B, 2, K]"""


class RewardHead(nn.Module):
    """The mean of each reward term, given that the episode goes on (case 0) or ends (case 1).

    A mean is a fraction of the term's logged range, trained by cross-entropy. So no plan can
    find a reward that was never seen, and a term that is constant in a case is exact.
    """

    low: Tensor
    """[2, K]"""
    span: Tensor
    precision: Tensor
    """[2, K] Gives the cross-entropy the curvature of a Gaussian with the term's variance."""
    copied: Tensor
    """[2, K] True where a term was never seen in a case, and follows the other case."""
    can_end: Tensor

    def __init__(self, width: int, n_terms: int) -> None:
        super().__init__()
        self.end = zeroed(nn.Linear(width, 1))
        self.terms = zeroed(nn.Linear(width, 2 * n_terms))
        for name in ("low", "span", "precision"):
            self.register_buffer(name, torch.zeros(2, n_terms))
        self.register_buffer("copied", torch.zeros(2, n_terms, dtype=torch.bool))
        self.register_buffer("can_end", torch.tensor(True))

    @torch.no_grad()
    def adapt(self, train: Episodes) -> None:
        """Take each term's range from the training logs, and start from their means."""
        in_case = torch.stack([~train.ends, train.ends], dim=1)[..., None]
        reward = torch.where(in_case, train.reward[:, None], torch.nan)
        self.copied.copy_(reward.isnan().all(0))
        low, high = reward.nan_to_num(torch.inf).amin(0), reward.nan_to_num(-torch.inf).amax(0)
        self.low.copy_(low.masked_fill(self.copied, 0))
        self.span.copy_((high - low).masked_fill(self.copied, 0))
        fraction = (reward - self.low) / self.span
        mean = fraction.nanmean(0)
        variance = (fraction - mean).square().nanmean(0)
        self.precision.copy_((mean * (1 - mean) / variance).nan_to_num(0))
        self.terms.bias.copy_(mean.nan_to_num(0.5).logit(1e-6).flatten())
        self.end.bias.copy_(train.ends.float().mean().logit(1e-4))
        self.can_end.copy_(train.ends.any())

    def forward(self, hidden: Tensor) -> RewardLogits:
        return RewardLogits(
            self.end(hidden)[:, 0].float(), self.terms(hidden).float().unflatten(-1, self.low.shape)
        )

    def means(self, logits: RewardLogits) -> Tensor:
        """[B, 2, K] The mean of each term in each case."""
        terms = self.low + self.span * logits.terms.sigmoid()
        return torch.where(self.copied, terms.flip(1), terms)

    def end_chance(self, logits: RewardLogits) -> Tensor:
        return logits.end.sigmoid() * self.can_end

    def expected(self, logits: RewardLogits) -> tuple[Tensor, Tensor]:
        """The chance [B] that the episode ends, and the mean reward [B] over both cases."""
        end = self.end_chance(logits)
        going_on, ending = self.means(logits).sum(-1).unbind(1)
        return end, torch.lerp(going_on, ending, end)

    def tilt(self, logits: RewardLogits, amount: Tensor, later: Tensor) -> RewardLogits:
        """Reweight each result by exp(amount * its worth). Going on also earns `later` [B]."""
        going_on, ending = self.means(logits).sum(-1).unbind(1)
        terms = logits.terms + amount[:, None, None] * self.span / self.precision.clamp(min=1)
        return RewardLogits(logits.end + amount * (ending - going_on - later).detach(), terms)

    def loss(self, logits: RewardLogits, reward: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        """[B] each: the losses of the ending and of the known reward terms [B, K]."""
        case = ends.long()
        fraction = ((reward - self.low[case]) / self.span[case]).nan_to_num().clamp(0, 1)
        in_case = torch.where(ends[:, None], logits.terms[:, 1], logits.terms[:, 0])
        terms = F.binary_cross_entropy_with_logits(in_case, fraction, reduction="none")
        ending = F.binary_cross_entropy_with_logits(logits.end, ends.float(), reduction="none")
        return ending, (terms * self.precision[case] * ~reward.isnan()).sum(-1)
