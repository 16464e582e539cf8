"""Free-running prediction with the logged actions, beside persistence and a linear ARX model."""

from typing import NamedTuple

import torch
from torch import Tensor

from worldmodel.continuous.linear import Sums, solve
from worldmodel.continuous.model import ContinuousModel
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.regressor import Scaling
from worldmodel.tuples import take

ORIGINS, LONGEST, MOST_ROWS = 200, 2000, 40_000
DRIFT_ORIGINS, DRIFT_WINDOWS = 64, 3


class Arx:
    """Least squares on the latest `order` values of each observation, and `lags` of each input."""

    def __init__(self, model: ContinuousModel, train: Recording, order: int, lags: int) -> None:
        self.model, memory, at = model, model.memory, model.memory.positions()
        used = torch.zeros(memory.size, dtype=torch.bool)
        for part in (at.seen[:, :order], at.given[:, :lags], at.controls[:, :lags], at.context):
            used[part] = True
        used &= ~memory.reading(set(model.schema.setpoints))
        rows = train.settled(lags * model.schema.series).nonzero()[-MOST_ROWS:, 0]
        inputs, targets = model.examples(train, rows)
        self.used, self.scaling = used, Scaling(int(used.sum())).adapt(inputs[:, used])
        sums = Sums.of(self.scaling(inputs[:, used]), targets[:, : len(model.numbers)])
        self.weight = solve(sums).mean.T.float()

    @classmethod
    def best(cls, model: ContinuousModel, train: Recording, validation: Recording) -> "Arx":
        """Of the orders up to the model's own, the one that runs free best on validation logs."""
        reach = model.sizes.reach
        orders = sorted({min(order, reach.lags) for order in (1, 2, 4)})
        shapes = {(p, min(q, reach.input_lags)) for p in orders for q in (p, reach.input_lags)}
        candidates = [cls(model, train, *shape) for shape in sorted(shapes)]
        return min(candidates, key=lambda arx: float(free_error(model, validation, arx)))

    def run(self, logs: Recording, rows: Tensor) -> Tensor:
        memory, numbers, path = self.model.memory, self.model.numbers, []
        seen = logs.history.seen[rows[:, 0]]
        for row in rows.unbind(1):
            history = take(logs.history, row)
            applied = memory.applied(history._replace(seen=seen), logs.control[row])
            change = self.scaling(memory.features(applied)[:, self.used]) @ self.weight[:-1]
            now = seen[..., 0].index_add(1, numbers, change + self.weight[-1]).clamp(-50, 50)
            seen = memory.outputs(seen, now)
            path.append(now[:, numbers])
        return torch.stack(path, 1)


def free_run(
    model: ContinuousModel, logs: Recording, rows: Tensor, copies: int = 1, noisy: bool = False
) -> Tensor:
    """[M * copies, B, T, n] The observed numbers after each of the rows [B, T], from the first."""
    shape = model.sizes.members * copies, len(rows)
    rows = rows.repeat(shape[0], 1)
    history, path = take(logs.history, rows[:, 0]), []
    for row in rows.unbind(1):
        replay = take(logs.history, row + (logs.left[row] > 0))
        luck = torch.randn(len(row), len(model.numbers)) if noisy else None
        history, _, following, _ = model.imagine(history, logs.control[row], replay, luck)
        path.append(following[:, model.numbers])
    return torch.stack(path, 1).unflatten(0, shape)


def windows(
    model: ContinuousModel, logs: Recording, most: int = ORIGINS, spans: int = 1
) -> tuple[Tensor, Tensor]:
    """Rows [B, T] from origins spread over the logs, and what followed them [B, T, n]."""
    origins = (logs.settled(model.warm_up) & logs.following.isfinite().any(1)).nonzero()[:, 0]
    origins = origins[torch.linspace(0, len(origins) - 1, min(most, len(origins))).long()]
    return _scored(model, logs, origins, spans * min(model.sizes.reach.longest, 200))


def _scored(
    model: ContinuousModel, logs: Recording, origins: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    rows, inside = logs.ahead(origins, min(steps, int(logs.left.max()) + 1))
    scored = inside & logs.acted[rows].cummin(1).values
    return rows, logs.following[rows][..., model.numbers].masked_fill(~scored[..., None], torch.nan)


def free_error(model: ContinuousModel, logs: Recording, arx: Arx | None = None) -> Tensor:
    """The mean squared error of runs that are a few windows long, in which drift shows."""
    rows, actual = windows(model, logs, DRIFT_ORIGINS, DRIFT_WINDOWS)
    predicted = arx.run(logs, rows) if arx else free_run(model, logs, rows).mean(0)
    return (predicted - actual).square().nanmean().nan_to_num()


class Forecasts(NamedTuple):
    """In training standard deviations."""

    errors: dict[str, Tensor]
    """[B, T, n] From many origins. NaN where nothing was measured."""
    coverage: float
    paths: dict[str, Tensor]
    """[T, n] One run through the longest unbroken stretch, with the `actual` values."""

    def overall(self) -> dict[str, object]:
        def size(error: Tensor) -> float | None:
            return float(mean.sqrt()) if (mean := error.square().nanmean()).isfinite() else None

        whole = {name: size(self.paths[name] - self.paths["actual"]) for name in self.errors}
        return {name: size(error) for name, error in self.errors.items()} | {
            "coverage": self.coverage,
            "steps": self.errors["model"].shape[1],
            "longest_run": whole | {"steps": len(self.paths["actual"])},
        }


@torch.no_grad()
def forecast(
    model: ContinuousModel, train: Recording, validation: Recording, logs: Recording
) -> Forecasts | None:
    """None if no measured number follows any decision."""
    if not all(part.following[:, model.numbers].isfinite().any() for part in (train, logs)):
        return None
    arx = Arx.best(model, train, validation)

    def predictions(rows: Tensor) -> dict[str, Tensor]:
        held = logs.history.seen[rows[:, :1], :, 0][..., model.numbers].expand(
            -1, rows.shape[1], -1
        )
        own = free_run(model, logs, rows).mean(0)
        return {"model": own, "persistence": held, "linear": arx.run(logs, rows)}

    rows, actual = windows(model, logs)
    errors = {name: values - actual for name, values in predictions(rows).items()}
    low, high = band(free_run(model, logs, rows, -(-20 // model.sizes.members), noisy=True))
    coverage = float(((actual >= low) & (actual <= high)).sum() / actual.isfinite().sum())
    origin = (logs.left * logs.settled(model.warm_up)).argmax()[None]
    rows, actual = _scored(model, logs, origin, min(LONGEST, int(logs.left[origin]) + 1))
    paths = {name: values[0] for name, values in (predictions(rows) | {"actual": actual}).items()}
    return Forecasts(errors, coverage, paths)


def band(samples: Tensor) -> tuple[Tensor, Tensor]:
    """The 90% interval of Gaussian samples [S, ...]."""
    mean, margin = samples.mean(0), 1.73 * samples.std(0) * (1 + 1 / len(samples)) ** 0.5
    return mean - margin, mean + margin
