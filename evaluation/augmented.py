"""C-PDIS on held-out episodes, for which the chance of each annotation has to be worked out."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from evaluation import counterfactual
from evaluation.annotations import Notes, imputed
from evaluation.estimators import Trajectories
from evaluation.evidence import Evidence
from evaluation.requests import log_need
from worldmodel.networks import mlp, pick
from worldmodel.training import minimise

STRATA = [0.002, 0.01, 0.03, 0.07, 0.15, 0.3, 0.5, 0.7, 0.9, 0.98]
"""Edges of the chance of being annotated. Steps between two edges count as equally likely."""
ANSWERED = 0.95
"""With this share of the neediest pairs annotated, and no others, the design is taken as known."""


@dataclass(frozen=True)
class Augmented:
    """The evidence, with annotations counted as actions that were taken."""

    evidence: Evidence
    notes: Notes

    def _values(self, handed_back: bool) -> Tensor:
        """[N, A] With `handed_back`, no fitted value converts an annotation of logged practice."""
        evidence = self.evidence
        q = evidence.logged_q if handed_back else evidence.q
        values = self.notes.at(evidence.logs, q, evidence.logged_q).double()
        return imputed(values, evidence.logs) if self.notes.impute else values

    @cached_property
    def values(self) -> Tensor:
        """[N, A] The annotations, as returns of the policy."""
        return self._values(handed_back=False)

    @cached_property
    def shares(self) -> Tensor:
        action = self.evidence.episodes.action.clamp(min=0)
        return counterfactual.equal_shares(action, self.values)

    @cached_property
    def behaviour(self) -> Tensor:
        """[N, A] The augmented behaviour policy."""
        evidence, annotated = self.evidence, self.values.isfinite()
        action = evidence.episodes.action.clamp(min=0)
        need = log_need(evidence.logs, evidence.policy, evidence.behaviour)
        asked = need >= need.masked_fill(~annotated, torch.inf).min()
        if annotated.sum() >= ANSWERED * asked.scatter(1, action[:, None], False).sum():
            return counterfactual.behaviour_when_asked(
                evidence.behaviour, action, self.shares, asked
            )
        kind = _kinds(evidence, annotated, need, asked.any(-1))
        return counterfactual.augmented_behaviour(evidence.behaviour, action, self.shares, kind)

    def _terms(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """[N] each: the logged action's ratio, and the weighted sum of these annotations."""
        evidence, episodes = self.evidence, self.evidence.episodes
        policy, action = evidence.policy[: episodes.n_rows].double(), episodes.action.clamp(min=0)
        own, total = counterfactual.step_terms(policy, self.behaviour, self.shares, action, values)
        return torch.where(evidence.followed, own, 1.0), total * evidence.followed

    def returns(self, handed_back: bool = False) -> Tensor:
        """[E] Their mean is C-PDIS. With `handed_back`, logged practice follows a cut log."""
        x = self.evidence.trajectories(handed_back, limited=False)
        ratio, annotated = self._terms(self._values(True) if handed_back else self.values)
        return counterfactual.c_pdis_returns(ratio, x.reward, annotated, x.discount, x.ragged)

    @cached_property
    def weights(self) -> Tensor:
        """[E] They average 1 unless the chance of each annotation was misjudged."""
        ratios = self._terms(self.values.isfinite().double())
        return counterfactual.c_pdis_weights(*ratios, self.evidence.spans)

    def normalised(self, counts: Tensor | None = None) -> Tensor:
        """C-PDIS with each step's weights divided by their total."""
        x = self.reweighted(self.evidence.trajectories(limited=False))
        values, ratios = (self._terms(v)[1] for v in (self.values, self.values.isfinite().double()))
        return counterfactual.weighted_c_pdis(x, values, ratios, counts)

    def reweighted(self, x: Trajectories) -> Trajectories:
        """The same episodes, with the logged actions' augmented ratios."""
        return replace(x, log_ratio=self._terms(self.shares)[0].log())


def _kinds(evidence: Evidence, annotated: Tensor, need: Tensor, asked: Tensor) -> Tensor:
    """[N] Steps that were about equally likely to be annotated [N, A], and for the same action.

    A cross-fitted classifier gives the chance, from the history alone: a kind that knew the
    step's own annotation would know its logged action too.
    """
    logs, n = evidence.logs, len(annotated)
    step, policy = logs.episodes.step, evidence.policy[:n]
    most = need.amax(-1).clamp(-12, 12) / 3
    scalars = [most, asked, step.log1p(), step == 0, policy.amax(-1), evidence.value[:n]]
    inputs = torch.cat([logs.state.known[:n], torch.stack([s.float() for s in scalars], 1)], 1)
    inputs = (inputs - inputs.mean(0)) / inputs.std(0, correction=0).clamp(min=0.1)
    labels, logits = annotated.any(-1).float(), torch.zeros(n)
    half = logs.episodes.episode % 2 == 0
    for part in (half, ~half) if len(logs.episodes) > 1 else ():
        network, rows = mlp(inputs.shape[1], 32, 1), (~part).nonzero()[:, 0]
        base = labels[rows].mean().logit(1e-4)

        def loss(batch: Tensor, network: torch.nn.Module = network, base: Tensor = base) -> Tensor:
            guess = base + network(inputs[batch])[:, 0]
            return F.binary_cross_entropy_with_logits(guess, labels[batch])

        minimise(loss, rows[torch.randint(len(rows), (300, 1024))].unbind(), network, 3e-2, 0.05)
        logits[part] = base + network(inputs[part])[:, 0].detach()
    kind = torch.bucketize(logits.sigmoid(), torch.tensor(STRATA))
    # Finer kinds are noisier, so they tell actions apart only if the annotator did.
    favourite = max(policy.argmax(-1), need.argmax(-1), key=lambda a: pick(annotated, a).sum())
    if pick(annotated, favourite).sum() > 1.5 * annotated.sum() / (policy.shape[1] - 1):
        kind = kind * policy.shape[1] + favourite
    return kind.masked_fill(~evidence.followed, -1)
