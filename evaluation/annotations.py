"""How annotations are used: in the doubly robust model, in C-PDIS, and which ones to ask for."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from evaluation import counterfactual
from evaluation.estimators import Trajectories
from evaluation.evidence import Evidence
from evaluation.fqe import Examples
from worldmodel.beliefs import Beliefs
from worldmodel.networks import mlp, pick
from worldmodel.training import adamw

STRATA = [0.002, 0.01, 0.03, 0.07, 0.15, 0.3, 0.5, 0.7, 0.9, 0.98]
"""Edges of the chance of being annotated. Steps between two edges count as equally likely."""
MOST_ACTIONS_APART = 32


@dataclass(frozen=True)
class Notes:
    values: Tensor
    """[rows, A] For each decision of the table. NaN where there is no annotation."""
    follow_logged: bool
    """Whether they describe logged practice after the annotated action, not the target policy."""
    impute: bool = False

    def at(self, logs: Beliefs, q: Tensor, logged_q: Tensor) -> Tensor:
        """[N, A] As the target policy's returns, given both policies' values [N + E, A]."""
        values = self.values[logs.episodes.source]
        return values + (q - logged_q)[: len(values)] if self.follow_logged else values


def as_examples(
    notes: Notes, logs: Beliefs, policy: Tensor, q: Tensor, logged_q: Tensor
) -> Examples:
    """Annotations as extra targets for Q (Mandyam et al., 2026), where they cannot bias DR.

    Their mean disagreement with the logs is removed. They weigh less the noisier they are.
    """
    episodes, values = logs.episodes, notes.at(logs, q, logged_q)
    row, action = values.isfinite().nonzero().T
    target = values[row, action]
    disagreement = target - q[row, action]
    noise = (logs.targets(q, policy, trace=0.0) - logs.logged(q))[episodes.acted].square().mean()
    scatter = (disagreement - disagreement.mean()).square().mean()
    precision = (noise / scatter).nan_to_num(1).clamp(max=2)
    weight = precision * (0.05 + policy[row, action])
    return Examples(row, action, (target - disagreement.mean())[:, None], weight)


def log_need(logs: Beliefs, policy: Tensor, behaviour: Tensor) -> Tensor:
    """[N, A] The log of the variance that each action's importance weight adds at each decision.

    It depends on the history alone, not on the action then logged or on what followed.
    """
    episodes, policy = logs.episodes, policy[: logs.episodes.n_rows].double()
    ratio = pick(policy, episodes.action).log() - pick(behaviour, episodes.action).log()
    weight = episodes.pad(ratio.masked_fill(~episodes.acted, -torch.inf)).cumsum(1)
    before = F.pad(weight, (1, 0))[episodes.episode, episodes.step]
    reach = before + episodes.step * torch.tensor(logs.discount).log()
    return 2 * (reach[:, None] + policy.log()) + (1 / behaviour.clamp(1e-6, 1 - 1e-6) - 1).log()


def most_needed(
    logs: Beliefs, need: Tensor, known: Tensor | None, count: int
) -> tuple[Tensor, Tensor]:
    """The decisions and actions [up to count] to annotate next, the most useful first."""
    episodes = logs.episodes
    need = need.scatter(1, episodes.action.clamp(min=0)[:, None], -torch.inf)
    need = need.masked_fill(~episodes.acted[:, None], -torch.inf)
    if known is not None:
        need = need.masked_fill(known[episodes.source].isfinite(), -torch.inf)
    best = need.flatten().topk(min(count, int(need.isfinite().sum()))).indices
    return episodes.source[best // need.shape[1]], best % need.shape[1]


def _imputed(values: Tensor, logs: Beliefs) -> Tensor:
    """Fill each gap with the mean annotation of the same cell, step and action, if it has one."""
    episodes = logs.episodes
    key = logs.situation.cell[: len(values)] * (episodes.step.max() + 1) + episodes.step
    distinct, kind = key.unique(return_inverse=True)
    total, count = (
        values.new_zeros(len(distinct), values.shape[1]).index_add(0, kind, part)
        for part in (values.nan_to_num(), values.isfinite().to(values.dtype))
    )
    filled = torch.where(values.isnan(), (total / count)[kind], values)
    return filled.scatter(1, episodes.action.clamp(min=0)[:, None], torch.nan)


def _kinds(evidence: Evidence, annotated: Tensor) -> Tensor:
    """[N] Steps that were about equally likely to be annotated, and for the same action.

    A cross-fitted classifier gives the chance, from the history alone: a kind that knew the
    step's own annotation would know its logged action too.
    """
    logs, n = evidence.logs, len(annotated)
    step, policy = logs.episodes.step, evidence.policy[:n]
    need = log_need(logs, policy, evidence.behaviour).amax(-1).clamp(-12, 12) / 3
    scalars = [need, step.log1p(), step == 0, policy.amax(-1), evidence.value[:n] / logs.scale]
    inputs = torch.cat([logs.state.known[:n], torch.stack([s.float() for s in scalars], 1)], 1)
    inputs = (inputs - inputs.mean(0)) / inputs.std(0, correction=0).clamp(min=0.1)
    labels, logits, half = annotated.float(), torch.zeros(n), logs.episodes.episode % 2 == 0
    for part in (half, ~half) if len(logs.episodes) > 1 else ():
        network, rows = mlp(inputs.shape[1], 32, 1), (~part).nonzero()[:, 0]
        optimizer = adamw(network.parameters(), 2e-2, weight_decay=0.05)
        base = labels[rows].mean().logit(1e-4)
        with torch.enable_grad():
            for batch in rows[torch.randint(len(rows), (300, 1024))]:
                optimizer.zero_grad()
                guess = base + network(inputs[batch])[:, 0]
                F.binary_cross_entropy_with_logits(guess, labels[batch]).backward()
                optimizer.step()
        logits[part] = base + network(inputs[part])[:, 0].detach()
    kind = torch.bucketize(logits.sigmoid(), torch.tensor(STRATA))
    if policy.shape[1] <= MOST_ACTIONS_APART:
        kind = kind * policy.shape[1] + policy.argmax(-1)
    return kind.masked_fill(~evidence.followed, -1)


def c_pdis_episodes(
    evidence: Evidence, x: Trajectories, notes: Notes | None
) -> tuple[Tensor, Tensor]:
    """[E] each: the C-PDIS return and weight of each of the policy's episodes `x`."""
    logs, episodes = evidence.logs, evidence.episodes
    ratio, annotated, mass = x.log_ratio.exp(), *[torch.zeros_like(x.reward)] * 2
    if notes is not None:
        values = notes.at(logs, evidence.q, evidence.logged_q).double()
        values = _imputed(values, logs) if notes.impute else values
        action = episodes.action.clamp(min=0)
        shares = counterfactual.equal_shares(action, values)
        kind = _kinds(evidence, values.isfinite().any(-1))
        augmented = counterfactual.augmented_behaviour(evidence.behaviour, action, shares, kind)
        given = evidence.policy[: episodes.n_rows].double(), augmented, shares, action
        own, total = counterfactual.step_terms(*given, values)
        _, weight = counterfactual.step_terms(*given, values.isfinite().double())
        ratio, annotated, mass = (
            episodes.pad(torch.where(evidence.followed, part, fill), fill)
            for part, fill in ((own, 1.0), (total, 0.0), (weight, 0.0))
        )
    returns = counterfactual.c_pdis_returns(ratio, x.reward, annotated, x.discount)
    return returns, counterfactual.c_pdis_weights(ratio, mass)
