"""Gather evidence on held-out episodes from models that never saw them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from evaluation.annotations import Notes, as_examples
from evaluation.behaviour import behaviour, calibrate
from evaluation.costs import CostModel
from evaluation.estimators import LARGEST_RATIO
from evaluation.evidence import Evidence
from evaluation.fqe import CriticValues, FreshValues, Values, fit_q
from evaluation.stacking import choices_at_like_rows, stack
from evaluation.targets import Target
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.model import WorldModel
from worldmodel.logs.episodes import Episodes
from worldmodel.logs.splits import Splits
from worldmodel.networks import ActionValues, Situation
from worldmodel.tuples import combine

Head = Callable[[Situation], Tensor]
"""Gives Q [B, P, A]."""


class Fold(NamedTuple):
    """One model's view of the logs. It was fitted on `seen`, and judges `held_out`."""

    seen: Beliefs
    validation: Beliefs
    held_out: Beliefs
    behaviour: Tensor
    logged_q: Values


class Examiner:
    """Each model judges the `test` episodes of its own splits, and the results are pooled.

    A learned policy has one model. A given policy has one for each cross-fitting fold.
    """

    @torch.no_grad()
    def __init__(
        self,
        episodes: Episodes,
        models: list[tuple[WorldModel, Splits]],
        discount: float,
        critic: ActionValues | None = None,
    ) -> None:
        self.folds = []
        for model, splits in models:
            seen, validation, held_out = (
                Beliefs.of(model, episodes.select(splits.of(*names)), discount)
                for names in (["train"], ["validation"], ["test"])
            )
            logged_q = fit_q(_values(seen, 1, critic), seen, [seen.practice])
            chances = behaviour(held_out, calibrate(validation))
            self.folds.append(Fold(seen, validation, held_out, chances, logged_q))

        order = torch.cat([splits.of("test") for _, splits in models])
        parts = [fold.held_out for fold in self.folds]
        # Each model has cells of its own, so they are numbered apart.
        most = max(model.sizes.prototypes for model, _ in models)
        cells = [part.situation.cell + i * most for i, part in enumerate(parts)]
        situation = combine(self._pool, *(part.situation for part in parts))
        self.logs = replace(
            parts[0],
            episodes=episodes.select(order).within(models[0][0].schema.horizon),
            state=combine(self._pool, *(part.state for part in parts)),
            situation=situation._replace(cell=self._pool(*cells)),
            reward=torch.cat([part.reward for part in parts]),
            goes_on=torch.cat([part.goes_on for part in parts]),
        )
        self.behaviour = torch.cat([fold.behaviour for fold in self.folds])
        self.logged_q = self._pool(*(f.held_out.apply(f.logged_q)[:, 0] for f in self.folds))

    @torch.no_grad()
    def informed_by(self, target: Target) -> "Examiner":
        """A copy whose estimated propensities also draw on this given policy."""
        informed, logs = copy.copy(self), self.logs
        episodes, n = logs.episodes, logs.episodes.n_rows
        if episodes.propensity is None:
            counts = choices_at_like_rows(episodes, logs.state.known[:n], logs.practice.shape[1])
            informed.behaviour = stack(episodes, self.behaviour, counts, target(logs)[:n])
        return informed

    @torch.no_grad()
    def for_costs(self) -> Iterator["Examiner"]:
        """For each cost, a copy that takes it as the reward. Each fold fills in its own gaps."""
        if (cost := self.logs.episodes.cost) is None:
            return
        models = [CostModel(fold.seen) for fold in self.folds]
        filled = [
            [model.filled(logs) for logs in fold[:3]]
            for model, fold in zip(models, self.folds, strict=True)
        ]
        for i in range(cost.shape[1]):
            own = copy.copy(self)
            own.folds = [_paying(f, i, parts) for f, parts in zip(self.folds, filled, strict=True)]
            own.logs = self.logs.paying(i, torch.cat([held_out for *_, held_out in filled]))
            own.logged_q = self._pool(*(f.held_out.apply(f.logged_q)[:, 0] for f in own.folds))
            yield own

    @torch.no_grad()
    def fit(self, targets: list[Target], critic: ActionValues | None = None) -> list[Values]:
        """Each fold's values of these policies, from the logs alone."""
        return [
            fit_q(_values(f.seen, len(targets), critic), f.seen, [t(f.seen) for t in targets])
            for f in self.folds
        ]

    @torch.no_grad()
    def refine(self, target: Target, values: list[Values], notes: Notes) -> list[Values]:
        """One policy's values, fitted further to the annotations of the episodes each fold saw."""
        refined = []
        for (seen, *_, logged_q), q in zip(self.folds, values, strict=True):
            policy, own, logged = target(seen), seen.apply(q)[:, 0], seen.apply(logged_q)[:, 0]
            extra = as_examples(notes, seen, policy, own, logged)
            refined.append(fit_q(copy.deepcopy(q), seen, [policy], extra) if len(extra.row) else q)
        return refined

    @torch.no_grad()
    def deflate(self, target: Target, values: list[Values]) -> list[Head]:
        """A learned policy's values, with only the gain over practice that validation bears out.

        The policy chose the actions that were lucky in the training logs, so values fitted to
        those logs flatter it, and importance weights are too sparse to correct that in full.
        """
        return [_deflated(f, target, q) for f, q in zip(self.folds, values, strict=True)]

    @torch.no_grad()
    def evidence(self, targets: list[Target], values: Sequence[Head]) -> list[Evidence]:
        held_out = [fold.held_out for fold in self.folds]
        q = self._pool(*(logs.apply(own) for logs, own in zip(held_out, values, strict=True)))
        return [
            Evidence(self.logs, self.policy(target), self.behaviour, own, self.logged_q)
            for target, own in zip(targets, q.unbind(1), strict=True)
        ]

    def policy(self, target: Target) -> Tensor:
        """[N + E, A] A target's probabilities in the held-out episodes."""
        return self._pool(*(target(fold.held_out) for fold in self.folds))

    def _pool(self, *parts: Tensor) -> Tensor:
        """Join the folds' points: all their rows, then all the points after last rows."""
        if len(parts) == 1:
            return parts[0]
        sizes = [fold.held_out.episodes.n_rows for fold in self.folds]
        rows, finals = zip(
            *((p[:n], p[n:]) for p, n in zip(parts, sizes, strict=True)), strict=True
        )
        return torch.cat([*rows, *finals])


def _values(logs: Beliefs, n_policies: int, critic: ActionValues | None) -> Values:
    return FreshValues(logs, n_policies) if critic is None else CriticValues(critic)


def _paying(fold: Fold, cost: int, filled: list[Tensor]) -> Fold:
    seen, validation, held_out = (
        logs.paying(cost, own) for logs, own in zip(fold[:3], filled, strict=True)
    )
    logged_q = fit_q(FreshValues(seen, 1), seen, [seen.practice])
    return Fold(seen, validation, held_out, fold.behaviour, logged_q)


def _deflated(fold: Fold, target: Target, q: Values) -> Head:
    def blend(at: Situation, share: float) -> Tensor:
        logged = (fold.logged_q(at) * at.practice[:, None]).sum(-1, keepdim=True)
        return logged + share * (q(at) - logged)

    logs, policy = fold.validation, target(fold.validation)
    excess = (
        logs.logged(policy) / logs.propensity.clamp(min=1 / LARGEST_RATIO) - 1
    ) * logs.episodes.acted

    def unexplained(share: float) -> Tensor:
        """How much better the policy's own actions turned out than the blend expected."""
        values = logs.apply(lambda at: blend(at, share))[:, 0]
        return excess @ (logs.targets(values, policy, trace=0.0) - logs.logged(values))

    none, whole = unexplained(0.0), unexplained(1.0)
    share = float((none / (none - whole)).clamp(0, 1)) if none > whole else 1.0
    return lambda at: blend(at, share)
