"""Where the logs give support: a classifier of (state, action) pairs (Yan et al., 2025).

A state is the latest value of each column. The belief would not do: it keeps only what helped to
predict the logs, and so can map a row that was never seen onto a usual one.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from worldmodel.dynamics.layout import Layout
from worldmodel.errors import InputError
from worldmodel.logs.batches import in_order
from worldmodel.logs.episodes import Episodes
from worldmodel.logs.rulebook import Rulebook
from worldmodel.logs.schema import Schema
from worldmodel.networks import in_chunks, pick
from worldmodel.safety import GuardConfig
from worldmodel.support import Density, Neighbours, Polynomial, Score

CHUNK_ROWS, FEWEST_FOR_RUNS = 512, 20
ROUNDING = 1e-3
"""Steps that tie with the threshold stay supported, however a batch rounds their scores."""


def coordinates(schema: Schema) -> Tensor:
    """[V, D] From slots and levers to a point: z-scores for numbers, and one-hot categories."""
    blocks = [
        (torch.tensor(f.levels)[:, None] - f.mean) / (f.std or 1)
        if f.levels
        else torch.eye(max(1, f.n_codes))
        for f in schema.features
    ]
    to_points = torch.block_diag(*blocks, torch.eye(len(schema.levers)))
    # A setpoint does nothing to the process, so a new one is no new situation for the model.
    is_setpoint = [
        f.name in schema.setpoints for f in schema.features for _ in range(f.n_codes or 1)
    ]
    return to_points * ~torch.tensor(is_setpoint + [False] * len(schema.levers))[:, None]


def refuse_if_too_wide(config: GuardConfig, schema: Schema) -> None:
    size = coordinates(schema).shape[1]
    if config.kind == "polynomial" and not Polynomial.fits(size, config.degree, schema.n_actions):
        raise InputError(
            f"guard: a polynomial of degree {config.degree} in {size} dimensions, for each of "
            f"{schema.n_actions} actions, is too large. Lower guard.degree, or use kind density."
        )


class Guardian(nn.Module):
    """A pair is supported if its score reaches the threshold."""

    to_points: Tensor

    def __init__(self, to_points: Tensor, score: Score, threshold: float, rate: float) -> None:
        super().__init__()
        self.score, self.threshold = score, threshold
        self.rate = rate
        """The share of steps from new groups that it flags, if they are like the logged ones."""
        self.register_buffer("to_points", to_points, persistent=False)

    @classmethod
    @torch.no_grad()
    def fit(
        cls, config: GuardConfig, schema: Schema, train: Episodes, held_out: Episodes
    ) -> "Guardian":
        """Training steps shape the score. Their own scores are too high to set its threshold."""
        group, steps = held_out.group[held_out.episode][held_out.acted], _steps(schema, held_out)
        to_points = coordinates(schema)
        return cls.of_steps(
            config, to_points, schema.n_actions, _steps(schema, train), steps, group
        )

    @classmethod
    @torch.no_grad()
    def of_steps(
        cls,
        config: GuardConfig,
        to_points: Tensor,
        n_actions: int,
        train: tuple[Tensor, Tensor],
        held_out: tuple[Tensor, Tensor],
        group: Tensor,
    ) -> "Guardian":
        """From values [n, V] and joint actions [n], and the group of each held-out step."""
        score = _fit_score(config, train[0] @ to_points, train[1], n_actions)
        guardian = cls(to_points, score, -1e30, 0.0)
        scores = pick(guardian.scores(held_out[0]), held_out[1])
        if (finite := scores.isfinite()).any():
            guardian.threshold, guardian.rate = _calibrate(
                scores[finite], group[finite], config.false_alarms
            )
        return guardian

    def scores(self, known: Tensor) -> Tensor:
        """[B, A] From the latest values [B, V]."""
        return in_chunks(lambda part: self.score(part @ self.to_points), known, CHUNK_ROWS)

    def forward(self, known: Tensor) -> Tensor:
        """[B, A] True for the supported actions."""
        return self.scores(known.detach()) >= self.threshold


def _calibrate(scores: Tensor, group: Tensor, wanted: float) -> tuple[float, float]:
    """A threshold from held-out steps [n], and the share of new steps that will fall below it.

    That share is k / (n + 1) at the k-th lowest of independent steps. But odd steps come in runs
    within a group, so the new step counts as a run's worth, as the lowest of these show it.
    """
    n, order = len(scores), scores.argsort()
    lowest = order[: max(1, round(wanted * n), min(FEWEST_FOR_RUNS, n // 20))]
    run = float(group[lowest].unique(return_counts=True)[1].square().sum()) / len(lowest)
    below = max(0, math.floor(wanted * (n + run) - run))
    return float(scores[order[below]]) - ROUNDING, max(wanted, (below + run) / (n + run))


def _fit_score(config: GuardConfig, points: Tensor, action: Tensor, n_actions: int) -> Score:
    if config.kind == "polynomial":
        return Polynomial.fit(points, action, n_actions, config.degree, config.false_alarms)
    if config.kind == "neighbours":
        return Neighbours.fit(points, action, n_actions, config.neighbours)
    return Density.fit(points, action, n_actions, config.bandwidth)


def _steps(schema: Schema, episodes: Episodes) -> tuple[Tensor, Tensor]:
    """The latest values and the action, at each step whose action was recorded."""
    layout = Layout(schema.features)
    known = torch.cat([layout.filled(chunk).values[chunk.acted] for chunk in in_order(episodes)])
    return known, episodes.action[episodes.acted]


class Guard(NamedTuple):
    """What stands between a controller and its actions."""

    rulebook: Rulebook
    guardian: Guardian | None = None
