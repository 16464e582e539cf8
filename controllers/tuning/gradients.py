"""The gradient of a planner's result with respect to the model that it planned in.

The planner's weights w solve G(w) = mean(residual * d score / dw) = 0, where only the residuals
depend on the model. Each function returns `evaluate` of the weights, with a graph that reaches
the model through those residuals.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import jacrev, jvp, vmap

from worldmodel.tuples import combine

Weights = dict[str, Tensor]
Evaluate = Callable[[Weights], Tensor]


class Condition(NamedTuple):
    """What holds on average once a planner has converged, as seen in k samples."""

    weights: Weights
    terms: Callable[[Weights, Any], tuple[Tensor, Tensor]]
    """From weights and samples to the scores [k] and the residuals [k]."""
    samples: Any
    """A named tuple of tensors [k, ...], which carry the model's gradient."""


def _leaves(weights: Weights) -> Weights:
    return {name: weight.detach().requires_grad_() for name, weight in weights.items()}


def _gradient(output: Tensor, weights: Weights, along: Tensor | None = None) -> Weights:
    """With a graph of its own if it is taken `along` a vector that has one."""
    graph = along is not None and along.requires_grad
    parts = torch.autograd.grad(
        output, list(weights.values()), along, True, graph, materialize_grads=True
    )
    return dict(zip(weights, parts, strict=True))


def curvature(condition: Condition) -> float:
    """About the mean squared length of a score's gradient. Steps of 1 / this are stable."""
    weights = _leaves(condition.weights)
    score, _ = condition.terms(weights, condition.samples)
    probe = torch.randn_like(score)
    # What the samples share is measured exactly, since one probe could miss it.
    probes = torch.ones_like(score) / len(score), (probe - probe.mean()) / len(score) ** 0.5
    parts = (part for along in probes for part in _gradient(score, weights, along).values())
    return sum(float(part.square().sum()) for part in parts)


def unrolled(condition: Condition, evaluate: Evaluate, steps: int, rate: float) -> Tensor:
    """Through `steps` more steps of gradient descent."""
    weights = _leaves(condition.weights)
    for _ in range(steps):
        score, residual = condition.terms(weights, condition.samples)
        step = _gradient(score, weights, residual / len(residual))
        weights = {name: weights[name] - rate * step[name] for name in weights}
    return evaluate(weights)


def implicit(condition: Condition, evaluate: Evaluate, damping: float, woodbury: bool) -> Tensor:
    """By the implicit function theorem (Wang et al., 2021): dw = -inverse(H) dG.

    H is `damping` times the identity, plus with `woodbury` the samples' own dG / dw. That part
    has rank k, so its inverse needs only a k by k solve.
    """
    weights, terms, samples = condition
    leaves, fixed = _leaves(weights), combine(Tensor.detach, samples)
    weights = {name: leaf.detach() for name, leaf in leaves.items()}
    value = evaluate(leaves)
    along = jvp(lambda w: terms(w, fixed)[0], (weights,), (_gradient(value, leaves),))[1]
    k = len(along)
    if woodbury:

        def of_one(weights: Weights, sample: Any) -> Tensor:
            return torch.cat(terms(weights, combine(lambda part: part[None], sample)))

        parts = [j.flatten(2) for j in vmap(jacrev(of_one), (None, 0))(weights, fixed).values()]
        kernel = torch.stack([j[:, 0] @ j[:, 1].T for j in parts]).sum(0) / k
        share = torch.linalg.solve(kernel + damping * torch.eye(k), along)
    else:
        share = along / damping
    change = -share @ terms(weights, samples)[1] / k
    return value.detach() + (change - change.detach())
