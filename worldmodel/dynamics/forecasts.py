"""Free-running prediction on held-out logs, beside persistence and a linear model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.layout import Row
from worldmodel.dynamics.model import WorldModel
from worldmodel.logs.batches import CHUNK_ROWS, some_of
from worldmodel.logs.episodes import Episodes
from worldmodel.networks import ridge
from worldmodel.simulator import Simulator
from worldmodel.tuples import join, take

SAMPLES, ORIGINS, LINEAR_ROWS = 19, 2000, 100_000
NOMINAL = (SAMPLES - 1) / (SAMPLES + 1)
"""How often a real value lies between the lowest and highest sample, if the model is right."""
NO_PREDICTION = {
    **dict.fromkeys(("model", "persistence", "linear", "coverage")),
    "reason": "No measured observation follows a decision in the test split.",
}


@dataclass(frozen=True)
class Forecasts:
    errors: dict[str, Tensor]
    """[H] Mean squared error at each step ahead, in each column's training variance."""
    coverage: Tensor
    """[H] The share of measured values inside the model's NOMINAL interval."""
    counts: Tensor
    """[H] The measured values behind each."""
    names: list[str]
    ranking: Tensor
    """[B, C] The same as `predicted`, from other samples: sorting by it sorts none of the noise."""
    predicted: Tensor
    """[B, C] One step ahead, for the numeric columns `names`, in the user's units."""
    actual: Tensor
    """[B, C] NaN where not measured."""

    def overall(self) -> dict[str, float]:
        """The root mean square over all steps ahead, in standard deviations."""
        share = self.counts / self.counts.sum()
        errors = {name: float((error @ share).sqrt()) for name, error in self.errors.items()}
        return errors | {"coverage": float(self.coverage @ share)}


def numeric_columns(model: WorldModel) -> tuple[list[str], Tensor]:
    """The observed columns that are numbers, and a map [V, C] from changes in slots to theirs."""
    features = model.schema.observed
    units = [
        torch.tensor([0.0] * f.n_codes if f.categories else f.levels or [f.std]) for f in features
    ]
    numeric = [i for i, feature in enumerate(features) if not feature.categories]
    return [features[i].name for i in numeric], torch.block_diag(*units).T[:, numeric]


def _inside(drawn: Tensor, real: Tensor) -> Tensor:
    """[B, F] Whether each value lies within its samples [B, S, F]. Ties are broken at random."""
    below, tied = (drawn < real[:, None]).sum(1), (drawn == real[:, None]).sum(1)
    rank = below + (torch.rand(tied.shape) * (tied + 1)).long()
    return (rank > 0) & (rank < drawn.shape[1]) & ~real.isnan()


def _scoring(model: WorldModel, train: Episodes) -> tuple[Tensor, Tensor]:
    """A map [V, V] from slots to standardised scores, and each score's column [V].

    A numeric scale scores as its number, in its first slot. A category scores as its one-hot row.
    """
    layout = model.dynamics.observation.layout
    row = layout.expand(train.obs[:, : layout.n_columns])
    blocks = []
    for i, feature in enumerate(model.schema.observed):
        block = torch.eye(max(1, feature.n_codes))
        if feature.levels:
            block = torch.outer(
                (torch.tensor(feature.levels) - feature.mean) / feature.std, block[0]
            )
        elif feature.categories:
            shares = row.values[:, layout.column == i].sum(0) / row.measured[:, i].sum().clamp(
                min=1
            )
            block = block / (1 - shares.square().sum()).clamp(min=1e-6).sqrt()
        blocks.append(block)
    return torch.block_diag(*blocks), layout.column


def _linear_inputs(model: WorldModel, known: Tensor, action: Tensor) -> Tensor:
    parts = model.encoder.action.parts(action)
    return torch.cat([known, parts, torch.ones(len(known), 1)], dim=-1)


def _fit_linear(model: WorldModel, train: Episodes) -> Tensor:
    """Ridge regression of the change in each slot on the latest values and the action."""
    layout, own = model.encoder.layout, model.dynamics.own
    known = layout.filled(train).values
    change = own(layout.update(known, layout.expand(train.next_obs)).values - known)
    usable = (train.has_next & train.acted & ~train.ends).nonzero()[:, 0]
    return ridge(_linear_inputs(model, known[usable], train.action[usable]), change[usable])


@torch.no_grad()
def forecast(
    model: WorldModel, train: Episodes, logs: Beliefs, ahead: int = 5, origins: int = ORIGINS
) -> Forecasts | None:
    """Roll forward from logged histories with the logged actions, and no further observations.

    None if no observation follows any decision.
    """
    episodes, layout, own, samples = (
        logs.episodes,
        model.encoder.layout,
        model.dynamics.own,
        SAMPLES,
    )
    scored, next_obs = episodes.has_next & episodes.acted & ~episodes.ends, episodes.next_obs
    train = some_of(train, LINEAR_ROWS)
    (scoring, column), coefficients = _scoring(model, train), _fit_linear(model, train)
    row = scored.nonzero()[:, 0]
    row = row[torch.randperm(len(row))[:origins]]
    state = take(logs.state, row.repeat_interleave(samples))
    held = linear = logs.state.known[row]
    squares, inside, counts, first = (list[Tensor]() for _ in range(4))
    n_observed = len(model.schema.observed)
    while len(row) and len(squares) < ahead:
        action, real = episodes.action[row], layout.expand(next_obs[row])
        copies = row.repeat_interleave(samples)
        steps = (
            Simulator(model).imagine(take(state, part), episodes.action[at], next_obs[at]).state
            for part in torch.arange(len(copies)).split(CHUNK_ROWS // 2)
            for at in [copies[part]]
        )
        state = join(*steps)
        drawn = (own(state.known) @ scoring).unflatten(0, (len(row), samples))
        moved = own(linear) + _linear_inputs(model, linear, action) @ coefficients
        linear = torch.cat([moved, layout.update(linear, real).values[:, moved.shape[1] :]], -1)

        truth, measured = own(real.values) @ scoring, real.measured[:, column]
        errors = [
            # The mean of a few samples is noisy. That noise is ours, not the model's error.
            (drawn.mean(1) - truth).square() - drawn.var(1) / samples,
            (own(held) @ scoring - truth).square(),
            (moved @ scoring - truth).square(),
        ]
        squares.append((torch.stack(errors) * measured).sum((1, 2)))
        counts.append(real.measured[:, :n_observed].sum())
        codes = layout.collapse(Row(state.known, torch.ones(len(copies), layout.n_columns)))
        inside.append(
            _inside(codes.unflatten(0, drawn.shape[:2]), next_obs[row])[:, :n_observed].sum()
        )
        first = first or [
            *(half.mean(1) for half in drawn.chunk(2, 1)),
            truth.masked_fill(measured == 0, torch.nan),
        ]

        goes_on = ~episodes.is_last[row] & scored.roll(-1)[row]
        state = take(state, goes_on.repeat_interleave(samples).nonzero()[:, 0])
        row, held, linear = row[goes_on] + 1, held[goes_on], linear[goes_on]
    if not sum(counts):
        return None

    means = (torch.stack(squares, 1) / torch.stack(counts).clamp(min=1)).clamp(min=0)
    numeric = {i: f for i, f in enumerate(model.schema.observed) if not f.categories}
    slots = torch.searchsorted(column.contiguous(), torch.tensor(list(numeric), dtype=torch.long))
    std, mean = (
        torch.tensor([getattr(f, key) for f in numeric.values()]) for key in ("std", "mean")
    )
    return Forecasts(
        dict(zip(("model", "persistence", "linear"), means, strict=True)),
        torch.stack(inside) / torch.stack(counts).clamp(min=1),
        torch.stack(counts),
        [feature.name for feature in numeric.values()],
        *(scores[:, slots] * std + mean for scores in first),
    )
