"""Free-running prediction on held-out logs, beside persistence and a linear model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.model import WorldModel
from worldmodel.logs.episodes import Episodes
from worldmodel.networks import take
from worldmodel.simulator import Simulator


@dataclass(frozen=True)
class Forecasts:
    errors: dict[str, Tensor]
    """[H] Mean squared error at each step ahead, in each column's training variance."""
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
        return {name: float((error @ share).sqrt()) for name, error in self.errors.items()}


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
    parts = model.encoder.action.parts[action]
    return torch.cat([known, parts, torch.ones(len(known), 1)], dim=-1)


def _fit_linear(model: WorldModel, train: Episodes) -> Tensor:
    """Ridge regression of the change in each slot on the latest values and the action."""
    layout, own = model.encoder.layout, model.dynamics.own
    known = layout.filled(train).values
    change = own(layout.update(known, layout.expand(train.next_obs)).values - known)
    usable = (train.has_next & train.acted & ~train.ends).nonzero()[:, 0]
    usable = usable[torch.randperm(len(usable))[:100_000]]
    inputs = _linear_inputs(model, known[usable], train.action[usable]).double()
    gram = inputs.T @ inputs + torch.eye(inputs.shape[1])
    return torch.linalg.solve(gram, inputs.T @ change[usable].double()).float()


@torch.no_grad()
def forecast(
    model: WorldModel, train: Episodes, logs: Beliefs, ahead: int = 5, origins: int = 2000
) -> Forecasts | None:
    """Roll forward from logged histories with the logged actions, and no further observations.

    None if no observation follows any decision.
    """
    episodes, layout, own, samples = logs.episodes, model.encoder.layout, model.dynamics.own, 16
    scored, next_obs = episodes.has_next & episodes.acted & ~episodes.ends, episodes.next_obs
    (scoring, column), coefficients = _scoring(model, train), _fit_linear(model, train)
    row = scored.nonzero()[:, 0]
    row = row[torch.randperm(len(row))[:origins]]
    state = take(logs.state, row.repeat_interleave(samples))
    held = linear = logs.state.known[row]
    squares, counts, first = list[Tensor](), list[Tensor](), list[Tensor]()
    while len(row) and len(squares) < ahead:
        action, real = episodes.action[row], layout.expand(next_obs[row])
        copies = row.repeat_interleave(samples)
        state = Simulator(model).imagine(state, episodes.action[copies], next_obs[copies]).state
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
        counts.append(real.measured[:, : len(model.schema.observed)].sum())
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
        torch.stack(counts),
        [feature.name for feature in numeric.values()],
        *(scores[:, slots] * std + mean for scores in first),
    )
