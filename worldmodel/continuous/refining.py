"""For a model that runs free little better than ARX: blend the two, or train on free runs."""

import copy

import torch
from torch import Tensor

from worldmodel.continuous.effects import Effect
from worldmodel.continuous.forecasts import Arx, free_error
from worldmodel.continuous.model import ContinuousModel
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.responses import moves, response
from worldmodel.progress import track
from worldmodel.training import minimise
from worldmodel.tuples import combine, put, take

GOOD_ENOUGH, FEWEST_ROWS, FEW_GROUPS = 0.5, 2000, 30
UPDATES, WINDOW, RUNS, RESTART = 300, 40, 24, 0.3
BLENDS = (0.25, 0.5, 0.75)
SURE, MOST_ROWS = -1.0, 8192
"""A one-step loss, where the linear part alone has 0.5."""
SHIFT = 0.2
"""How far a step response may move out of its band, as a share of its peak."""


@torch.no_grad()
def refine(
    model: ContinuousModel, train: Recording, validation: Recording, effects: dict[str, Effect]
) -> bool:
    """Returns whether a result was kept: one that runs free better, and has the same effects.

    Under feedback a free run can cheat, by reading disturbances from later logged actions. That
    shows as a change in the step responses.
    """
    too_short = train.n_rows < FEWEST_ROWS or model.sizes.reach.longest < WINDOW / 2
    if too_short or not validation.following[:, model.numbers].isfinite().any():
        return False
    # Where the networks are far surer than any linear model, ARX has nothing to teach them.
    examples = model.examples(
        validation, validation.settled(model.warm_up).nonzero()[:MOST_ROWS, 0]
    )
    if model.dynamics.losses(*examples)[..., : len(model.numbers)].clamp(max=10).mean() < SURE:
        return False
    arx, least = Arx.best(model, train, validation), free_error(model, validation)
    if least < GOOD_ENOUGH * free_error(model, validation, arx):
        return False
    dynamics = model.dynamics
    first = best = copy.deepcopy(dynamics.state_dict())

    def keep_if_better() -> None:
        nonlocal best, least
        if (error := free_error(model, validation)) < least and same_effects(model, train, effects):
            best, least = copy.deepcopy(dynamics.state_dict()), error

    _fit_free_runs(model, train)
    keep_if_better()
    # Networks learn the quirks of a few runs, which fewer validation runs cannot reveal.
    unblended, is_few = best, len(train.group.unique()) < FEW_GROUPS
    least = least * (2 if is_few else 1)
    for share in BLENDS[is_few:]:
        dynamics.load_state_dict(unblended)
        _blend(model, arx, share)
        keep_if_better()
    dynamics.load_state_dict(best)
    return best is not first


def _blend(model: ContinuousModel, arx: Arx, share: float) -> None:
    """Hand this share of each predicted change to the ARX model, which forgets errors sooner."""
    dynamics, n = model.dynamics, len(model.numbers)
    scaling, weight = dynamics.scaling, torch.zeros_like(dynamics.weight[0, :, :n])
    slopes = arx.weight[:-1] * arx.scaling.gain[:, None]
    weight[:-1][arx.used] = (slopes / scaling.gain[arx.used, None]).nan_to_num(0, 0, 0)
    weight[-1] = arx.weight[-1] + (scaling.centre[arx.used] - arx.scaling.centre) @ slopes
    dynamics.weight[..., :n].lerp_(weight, share)
    for part in dynamics.last.parameters():
        part[..., :n] *= 1 - share


def _fit_free_runs(model: ContinuousModel, train: Recording) -> None:
    """Each run goes on from one window to the next, so that slow drift shows too."""
    usable = train.settled(model.warm_up).nonzero()[:, 0]
    row = usable[torch.randint(len(usable), (model.sizes.members * RUNS,))]
    history = take(train.history, row)

    def loss(_: object) -> Tensor:
        nonlocal row, history
        (rows, inside), path = train.ahead(row, WINDOW + 1), []
        for now, later in zip(rows[:, :-1].T, rows[:, 1:].T, strict=True):
            step = model.imagine(history, train.control[now], take(train.history, later))
            history = step.history
            path.append(step.following[:, model.numbers])
        actual = train.following[rows[:, :-1]][..., model.numbers]
        whole = inside & train.acted[rows].cummin(1).values
        scored = actual.isfinite() & whole[:, :-1, None]
        error = (torch.stack(path, 1) - actual.nan_to_num()) * scored

        again = (~whole[:, -1] | (torch.rand(len(row)) < RESTART)).nonzero()[:, 0]
        fresh = usable[torch.randint(len(usable), again.shape)]
        row = rows[:, -1].index_copy(0, again, fresh)
        history = put(combine(Tensor.detach, history), again, take(train.history, fresh))
        steps = model.examples(train, usable[torch.randint(len(usable), (256,))])
        one_step = model.dynamics.losses(*steps).mean()
        return (error.square().mean((0, 1)) + 1e-9).log().mean() + one_step

    dynamics, batches = model.dynamics.train(), track(range(UPDATES), "free runs", leave=False)
    minimise(loss, batches, dynamics.requires_grad_(True), 2e-3, 0.0, clip=1.0)
    dynamics.eval().requires_grad_(False)


def same_effects(model: ContinuousModel, train: Recording, effects: dict[str, Effect]) -> bool:
    """Whether the model's step responses are still about these."""
    for name, move in moves(model, train).items():
        curves = response(model, train, move).mean(0).T
        for i, (column, old) in enumerate(effects[name].responses.items()):
            now = curves[i] * next(f.std for f in model.schema.observed if f.name == column)
            now, slack = now / move.unit, SHIFT * max(map(abs, old.mean))
            if (
                (now < torch.tensor(old.low) - slack) | (now > torch.tensor(old.high) + slack)
            ).any():
                return False
    return True
