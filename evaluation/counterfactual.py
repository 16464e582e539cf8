"""Counterfactual-augmented importance sampling (Tang and Wiens, 2023).

An annotation is the return of an action that was not taken, if the target policy followed it.
NaN marks an action without one.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from evaluation.estimators import Trajectories
from evaluation.spans import Spans
from worldmodel.networks import pick


def equal_shares(action: Tensor, annotations: Tensor) -> Tensor:
    """[N, A] Each step's weight, shared equally by its logged and its annotated actions."""
    present = annotations.isfinite().scatter(-1, action[..., None], True).to(annotations.dtype)
    return present / present.sum(-1, keepdim=True)


def augmented_behaviour(behaviour: Tensor, action: Tensor, shares: Tensor, kind: Tensor) -> Tensor:
    """[N, A] pb+(b) = sum over a of pb(a) * E[share of b | kind, a].

    Steps of one `kind` [N] must have been equally likely to be annotated. An action never logged
    in a kind keeps its own weight. A step's own shares in place of this mean would be a bias.
    """
    n_actions = behaviour.shape[-1]
    augmented = torch.empty_like(behaviour)
    for rows in kind.argsort().split(kind.unique(return_counts=True)[1].tolist()):
        index = action[rows, None].expand(-1, n_actions)
        own = torch.eye(n_actions, dtype=shares.dtype)
        mean_shares = own.scatter_reduce(0, index, shares[rows], "mean", include_self=False)
        augmented[rows] = behaviour[rows] @ mean_shares
    return augmented


def behaviour_when_asked(
    behaviour: Tensor, action: Tensor, shares: Tensor, asked: Tensor
) -> Tensor:
    """[N, A] pb+ when the history decides which actions [N, A] are `asked` for unless logged.

    Some requests may have gone unanswered, so the shares are means over the steps with as many.
    """
    n_asked = asked.sum(-1, keepdim=True)
    n_open, sizes = n_asked[:, 0] - pick(asked, action).long(), torch.arange(asked.shape[1] + 1)
    kept = (1 / (1 + sizes.to(shares.dtype))).scatter_reduce(
        0, n_open, pick(shares, action), "mean", include_self=False
    )
    each = (1 - kept) / sizes.clamp(min=1)
    # Logging an action that was asked for leaves one request fewer.
    fewer, inside = (n_asked - 1).clamp(min=0), (behaviour * asked).sum(-1, keepdim=True)
    as_annotation = (inside - behaviour) * each[fewer] + (1 - inside) * each[n_asked]
    return torch.where(asked, behaviour * kept[fewer] + as_annotation, behaviour * kept[n_asked])


def step_terms(
    target: Tensor, augmented: Tensor, shares: Tensor, action: Tensor, annotations: Tensor
) -> tuple[Tensor, Tensor]:
    """[N] each: the logged action's ratio k(a), and the sum of k(b) * annotation(b)."""
    ratio = torch.where(shares > 0, shares * target / augmented, 0.0)
    return pick(ratio, action), (ratio * annotations.nan_to_num()).sum(-1)


def c_pdis_returns(
    ratio: Tensor, reward: Tensor, annotated: Tensor, discount: float, ragged: Spans | None = None
) -> Tensor:
    """[B] v[0] of v[t] = ratio * (reward + discount * v[t + 1]) + annotated. C-PDIS is its mean.

    Tensors are `ragged` [N], or else [B, T] and padded with ratio 1 and zeros. Without annotations
    this is PDIS; with every action annotated it is C*-PDIS; with one step it is C-IS.
    """
    spans = ragged or Spans.padded(ratio)
    # A ratio of zero is kept out of the logarithm, where it would have no gradient.
    weight = spans.cumsum(ratio.clamp(min=torch.finfo(ratio.dtype).tiny).log()).exp()
    return spans.total(weight * reward + spans.before(weight, 1) * annotated, discount)


def c_pdis_weights(ratio: Tensor, annotated_ratio: Tensor, ragged: Spans | None = None) -> Tensor:
    """[B] Each episode's total weight, from each step's sum of its annotated actions' ratios."""
    spans = ragged or Spans.padded(ratio)
    return c_pdis_returns(
        ratio, 1 - spans.after(torch.ones_like(ratio)), annotated_ratio, 1.0, spans
    )


def weighted_c_pdis(
    x: Trajectories, annotated: Tensor, annotated_ratio: Tensor, counts: Tensor | None = None
) -> Tensor:
    """C-PDIS, self-normalised step by step. `x` holds the logged actions' augmented ratios.

    The weight that reaches a step is divided between the logged actions and the annotations, and
    only the first part goes on. Without annotations this is CWPDIS; with all of them, C*-PDIS.
    """
    ratio, mean = x.log_ratio.exp(), x.reaching.mean
    goes_on, leaves = mean(ratio, counts, fill=1.0), mean(annotated_ratio, counts)
    earned = mean(ratio * x.reward + annotated, counts)
    total = goes_on + leaves
    reach = F.pad((goes_on / total).cumprod(-1)[..., :-1], (1, 0), value=1.0)
    return (reach * earned / total) @ x.discounts
