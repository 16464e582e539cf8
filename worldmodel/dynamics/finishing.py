"""The parts of a world model that are fitted once its encoder is frozen."""

import torch
from torch import Tensor

from worldmodel.beliefs import Beliefs
from worldmodel.draws import resampled, weighted
from worldmodel.dynamics.ensemble import SLOTS, WORTH
from worldmodel.dynamics.model import WorldModel
from worldmodel.networks import ridge
from worldmodel.progress import track
from worldmodel.training import minimise
from worldmodel.tuples import take

MOST_ROWS = 30_000
MEMBER_BATCH, MEMBER_UPDATES = 256, 1000


@torch.no_grad()
def finish(model: WorldModel, train: Beliefs) -> None:
    model.starts.adapt(train.episodes)
    _correlate(model, train)
    if model.ensemble.members:
        _fit_ensemble(model, train)


def _correlate(model: WorldModel, train: Beliefs) -> None:
    """Tie the columns' noise together as their errors were in the logs: a Gaussian copula."""
    episodes, dynamics, head = train.episodes, model.dynamics, model.dynamics.observation
    rows = (episodes.has_next & episodes.acted & ~episodes.ends).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows))[:MOST_ROWS]]
    if not len(rows) or not len(head.continuous):
        return
    next_obs, parts = episodes.next_obs[:, : head.layout.n_columns], []
    for chunk in rows.split(4096):
        state = take(train.state, chunk)
        hidden = dynamics(state, episodes.action[chunk]).hidden
        around = head.around_row(
            hidden, dynamics.own(state.known), head.layout.expand(next_obs[chunk])
        )
        parts.append((around.error.clamp(-4, 4) * around.counted, around.counted))
    error, counted = (torch.cat(part).double() for part in zip(*parts, strict=True))
    # Each pair from the rows that have both, shrunk towards none where those are few.
    covariance = error.T @ error / (counted.T @ counted + error.shape[1])
    deviation = covariance.diag().sqrt().clamp(min=1e-6)
    values, vectors = torch.linalg.eigh(
        (covariance / deviation / deviation[:, None]).fill_diagonal_(1)
    )
    root = vectors * values.clamp(min=0).sqrt()
    head.mixing.copy_(root / root.norm(dim=1, keepdim=True))


def _step_targets(model: WorldModel, train: Beliefs) -> Tensor:
    """[N, outputs] What the members predict. NaN where the logs do not show it."""
    episodes, n = train.episodes, train.episodes.n_rows
    belief, rows = train.state.belief, torch.randperm(n)[: 3 * MOST_ROWS]
    inputs = torch.nn.functional.pad(belief[rows], (0, 1), value=1.0)
    value = torch.full((len(belief),), train.typical_value)
    # Practice's value, linear in the belief. A cut log is continued by the last round's value.
    for _ in range(2):
        rest = train.discount * (episodes.is_last & train.goes_on) * value[train.following]
        returns = episodes.accumulate(train.reward + rest, train.discount)
        weights = ridge(inputs, returns[rows, None], penalty=30.0)[:, 0]
        value = belief @ weights[:-1] + weights[-1]
    worth = train.reward + train.discount * train.goes_on * value[train.following]
    known = model.dynamics.own(train.state.known)
    change = known[train.following] - known[:n]
    change[episodes.ends | ~episodes.has_next] = torch.nan
    return torch.cat([torch.stack([worth, train.reward, episodes.ends.float()], 1), change], 1)


def _fit_ensemble(model: WorldModel, train: Beliefs) -> None:
    ensemble, episodes, target = model.ensemble, train.episodes, _step_targets(model, train)
    ensemble.centre.copy_(target.nanmean(0).nan_to_num())
    ensemble.scale.copy_(target.sub_(ensemble.centre).square().nanmean(0).sqrt().nan_to_num())
    target /= ensemble.scale.clamp(min=1e-6)
    weight = torch.ones(target.shape[1])
    weight[WORTH], weight[SLOTS] = 4, 2 / len(weight[SLOTS])

    chance = (
        resampled(episodes.group[episodes.episode], ensemble.members) * episodes.acted
    ).cumsum(1)

    def loss(_: object) -> Tensor:
        rows = weighted(chance, ensemble.members, MEMBER_BATCH)
        guess = ensemble.standardised(train.state.belief[rows], episodes.action[rows])
        wanted = target[rows]
        return (((guess - wanted.nan_to_num()) * wanted.isfinite()).square() @ weight).mean()

    updates = min(MEMBER_UPDATES, 100 + episodes.n_rows // 20)
    batches = track(range(updates), "ensemble", leave=False)
    minimise(loss, batches, ensemble.requires_grad_(True), learning_rate=1e-2, weight_decay=0.02)
    ensemble.requires_grad_(False)
