"""Fitted Q evaluation of a deterministic policy, and the value of logged practice beside it."""

import copy

import torch
from torch import Tensor, nn

from worldmodel.continuous.model import ContinuousModel
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.regressor import WIDEST, Scaling
from worldmodel.networks import mlp, zeroed
from worldmodel.progress import track
from worldmodel.training import follow, minimise

WIDTH, BATCH_ROWS, TARGET_RATE = 64, 256, 0.2
FEWEST_UPDATES, UPDATES_PER_STEP, MOST_UPDATES = 1000, 15, 2500


class Values(nn.Module):
    """For the reward and then each cost [..., P], over the steps that are `left` [...]."""

    def __init__(
        self, model: ContinuousModel, features: Tensor, paid: Tensor, discount: float
    ) -> None:
        super().__init__()
        self.scaling = Scaling(features.shape[1]).adapt(features)
        self.discounts = torch.tensor([discount] + [1.0] * (paid.shape[1] - 1))
        self.steps = steps = model.sizes.reach.longest
        weights = self.discounts ** torch.arange(steps)[:, None]
        self.spans = nn.functional.pad(weights.cumsum(0), (0, 0, 1, 0))
        self.centre, self.scale = paid.mean(0), paid.std(0, correction=0) + 1e-9
        self.least, self.most = paid.amin(0).clamp(max=0), paid.amax(0).clamp(min=0)
        size, n = features.shape[1] + 2, paid.shape[1]
        self.policy = mlp(size + model.memory.n_controls, WIDTH, n, layers=2)
        self.logged = mlp(size, WIDTH, n, layers=2)
        for network in (self.policy, self.logged):
            zeroed(network[-1])  # type: ignore[arg-type]

    def forward(self, features: Tensor, left: Tensor, control: Tensor | None = None) -> Tensor:
        """The policy's Q of a control or, without one, the value of logged practice."""
        time = torch.stack([left / self.steps, 1 / left.clamp(min=1)], -1)
        inputs = [self.scaling(features).clamp(-WIDEST, WIDEST), time]
        if control is None:
            output = self.logged(torch.cat(inputs, -1))
        else:
            output = self.policy(torch.cat([*inputs, control], -1))
        return self.spans[left] * self.centre + self.spans[left].sqrt() * self.scale * output

    def bounded(self, features: Tensor, left: Tensor, control: Tensor | None = None) -> Tensor:
        """The same, within what the logged steps could add up to."""
        span = self.spans[left]
        return self(features, left, control).clamp(span * self.least, span * self.most)


def fit_values(
    model: ContinuousModel, train: Recording, paid: Tensor, own: Tensor, discount: float
) -> Values:
    """From what each logged step `paid` [N, P], and the policy's `own` control there [N, U]."""
    features, step = model.memory.features(train.history), train.history.step
    values, steps = Values(model, features, paid[train.acted], discount), model.sizes.reach.longest
    target, is_series = copy.deepcopy(values).requires_grad_(False), model.schema.series
    is_final = train.ends | (step == steps - 1) & (not is_series) | (steps == 1)
    usable = train.acted & ((train.left > 0) | is_final) & ((step < steps) | is_series)
    if not len(usable := usable.nonzero()[:, 0]):
        return values

    def loss(_: object) -> Tensor:
        rows = usable[torch.randint(len(usable), (BATCH_ROWS,))]
        left = torch.randint(steps, rows.shape) + 1 if is_series else steps - step[rows]
        later, total = rows + (train.left[rows] > 0), torch.zeros(())
        follow(target, values, TARGET_RATE)
        for now, then in ((train.control[rows], own[later]), (None, None)):
            after = target.bounded(features[later], (left - 1) * ~train.ends[rows], then)
            error = values(features[rows], left, now) - paid[rows] - values.discounts * after
            total = total + (error / values.scale).square().mean()
        return total

    updates = min(MOST_UPDATES, FEWEST_UPDATES + UPDATES_PER_STEP * steps, 50 + len(usable) // 2)
    minimise(loss, track(range(updates), "values", leave=False), values, 4e-3, 0.05, clip=1.0)
    return values.requires_grad_(False)
