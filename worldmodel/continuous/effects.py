"""What each action does, and whether the logs can tell that apart from the feedback that set it."""

from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor

from worldmodel.continuous.linear import Posterior, Sums, solve
from worldmodel.continuous.model import ContinuousModel
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.regressor import MOST_ROWS, Scaling
from worldmodel.logs.schema import Lever
from worldmodel.networks import take

CLEAR = 4.0
"""Standard errors. A response is searched over many steps and columns, so two would not do."""
LEAST_FREE, AMPLY_FREE, AMPLE_MOVES, TOGETHER = 0.005, 0.25, 100, 0.5
DRAWS, ORIGINS, LONGEST, STEP = 200, 32, 200, 0.5
REASONS = {
    "fixed": "It never moved in the training logs.",
    "feedback": "Feedback or a schedule explains almost all of its moves.",
    "faint": "It moved too little, apart from feedback, for any effect to show.",
    "mirror": "Its apparent effect is the one that feedback alone would produce, as when the "
    "controller saw more than the logs hold.",
    "tied": "It moves together with an action whose effect cannot be told from feedback.",
}


class Figure(BaseModel):
    value: float
    low: float
    high: float


class Response(BaseModel):
    """Of one observation to a lasting step, in its own units for each unit of the action."""

    mean: list[float]
    low: list[float]
    high: list[float]
    gain: Figure | None
    """At the last step. None if the logs show no clear effect."""
    dead_time: Figure | None
    """In steps."""


class Effect(BaseModel):
    """Of one action column."""

    learnable: bool
    reason: str | None
    free_share: float
    """The size of the moves that the history does not explain, over the column's deviation."""
    step: str
    responses: dict[str, Response]
    """Empty unless it is learnable."""

    def summary(self) -> dict[str, Any]:
        """Without the curves."""
        return self.model_dump(exclude={"responses": {"__all__": {"mean", "low", "high"}}})


class Move(NamedTuple):
    """A step in one action column."""

    slots: Tensor
    """[U] True for the column's part of a control."""
    direction: Tensor
    """[U]"""
    unit: float
    """The size of `direction` in the user's units."""
    label: str


def moves(model: ContinuousModel, train: Recording) -> dict[str, Move]:
    """A lever rises. Any other column goes from its commonest choice to the next."""
    schema, each, found = model.schema, torch.eye(model.memory.n_controls), {}
    places = torch.arange(len(each)).split([1] * len(schema.levers) + list(schema.action_shape))
    for column, place in zip([*schema.levers, *schema.actions], places, strict=True):
        slots = each[place].any(0)
        if isinstance(column, Lever):
            found[column.name] = Move(slots, each[place[0]], column.std, "a rise of one unit")
            continue
        usual, other = train.control[:, place].sum(0).argsort(descending=True).repeat(2)[:2]
        label = f"a switch from {column.labels[usual]} to {column.labels[other]}"
        found[column.name] = Move(slots, each[place[other]] - each[place[usual]], 1.0, label)
    return found


def _draws(found: Posterior, scaling: Scaling) -> Tensor:
    """[1 + DRAWS, F, O] The mean weights on unscaled features, then draws of them."""
    drawn = torch.nn.functional.pad(found.deviations(DRAWS), (0, 0, 0, 0, 1, 0))
    return (found.mean.T.float() + drawn)[:, :-1] * scaling.gain[:, None]


def _clarity(draws: Tensor) -> Tensor:
    """The first of [1 + DRAWS, ...], in standard errors. A few unstable draws do not count."""
    low, high = draws[1:].sort(0).values[[round(0.16 * DRAWS), round(0.84 * DRAWS)]]
    return (2 * draws[0] / (high - low)).nan_to_num(0, 0, 0)


def _linear_response(model: ContinuousModel, weights: Tensor, move: Move, steps: int) -> Tensor:
    """[1 + DRAWS, steps, n] In linear models with these weights."""
    memory, at, numbers, path = model.memory, model.memory.positions(), model.numbers, []
    own, driven = (weights[:, p.flatten(), : len(numbers)] for p in (at.seen[numbers], at.controls))
    seen = torch.zeros(len(weights), len(numbers), memory.outputs.size)
    controls = torch.zeros(at.controls.shape)
    for _ in range(steps):
        controls = memory.inputs(controls, move.direction)
        change = (seen.flatten(1)[:, None] @ own)[:, 0] + controls.flatten() @ driven
        seen = memory.outputs(seen, (seen[..., 0] + change).clamp(-1e4, 1e4))
        path.append(seen[..., 0])
    return torch.stack(path, 1)


def response(model: ContinuousModel, train: Recording, move: Move) -> Tensor:
    """[M, steps, n] In each member: from logged histories, the step against holding still."""
    longest, members = model.sizes.reach.longest, model.sizes.members
    rows = model.starts_in(train)
    rows = rows[torch.linspace(0, len(rows) - 1, ORIGINS).long()]
    held, slots = train.control[rows], move.slots
    if slots[: len(model.schema.levers)].any():
        # Towards the middle of the logged range, where the model knows most.
        size = torch.where(held[:, slots] > 0, -STEP, STEP)
    else:
        held, size = torch.where(slots, move.direction < 0, held), torch.ones(ORIGINS, 1)
    control = torch.cat([held, held + size * move.direction]).repeat(members, 1)
    history, path = take(train.history, rows.repeat(2 * members)), []
    for _ in range(min(LONGEST, longest * (1 + 2 * model.schema.series))):
        fresh = history._replace(age=torch.zeros_like(history.age))
        history, _, following, _ = model.imagine(history, control, fresh)
        before, after = following[:, model.numbers].unflatten(0, (members, 2, -1)).unbind(1)
        path.append(((after - before) / size).mean(1))
    return torch.stack(path, 1)


def dead_time(curves: Tensor) -> Tensor:
    """[S] Of responses [S, steps]: back from where each passes 10% and 30% of its peak, along
    a first-order lag."""
    peak = curves.gather(1, curves.abs().argmax(1, keepdim=True))
    share = torch.nn.functional.pad((curves / peak).nan_to_num(), (1, 0))

    def passes(level: float) -> Tensor:
        after = (share >= level).long().argmax(1, keepdim=True).clamp(min=1)
        high, low = share.gather(1, after), share.gather(1, after - 1)
        return (after - (high - level) / (high - low))[:, 0]

    return (passes(0.1) - 0.42 * (passes(0.3) - passes(0.1))).clamp(min=0)


def _described(own: Tensor, linear: Tensor, misfit: Tensor, is_clear: bool) -> Response:
    """From the members' responses [M, steps] and the linear ones [1 + DRAWS, steps]."""
    mean, ends = own.mean(0), torch.tensor([0.025, 0.975])
    samples = own[torch.arange(DRAWS) % len(own)] + linear[1:] - linear[0]
    both = torch.stack([curves.quantile(ends, dim=0) for curves in (samples, linear[1:])])
    low, high = both[:, 0].amin(0).minimum(mean) - misfit, both[:, 1].amax(0).maximum(mean) + misfit
    if not is_clear:
        low, high = low.clamp(max=0), high.clamp(min=0)
    gain = delay = None
    if is_clear:
        gain = Figure(value=mean[-1], low=low[-1], high=high[-1])
        value = dead_time(mean[None])
        spread = torch.cat([value, dead_time(torch.cat([own, linear])).nanquantile(ends)])
        # The construction itself is good to half a step.
        delay = Figure(value=value, low=(spread.min() - 0.5).clamp(min=0), high=spread.max() + 0.5)
    curves = {"mean": mean.tolist(), "low": low.tolist(), "high": high.tolist()}
    return Response(**curves, gain=gain, dead_time=delay)


@torch.no_grad()
def find_effects(model: ContinuousModel, train: Recording) -> dict[str, Effect]:
    """Linear fits with no prior supply the doubt, since a prior would settle what the logs leave
    open, and so give feedback's sign with confidence."""
    memory, schema, n = model.memory, model.schema, len(model.numbers)
    rows = train.settled(model.warm_up).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows))[:MOST_ROWS]]
    used, at = ~memory.reading(set(schema.setpoints)), memory.positions()
    inputs, targets = model.examples(train, rows)
    scaling = Scaling(memory.size).adapt(inputs, used)
    weights = _draws(solve(Sums.of(scaling(inputs), targets[:, : model.dynamics.numbers])), scaling)

    before, control = memory.features(take(train.history, rows)), train.control[rows]
    scaling = Scaling(memory.size).adapt(before, used)
    practice = solve(Sums.of(scaling(before), control))
    reaction = _draws(practice, scaling)[:, at.seen[model.numbers]].mT @ memory.outputs.write
    free, spread = practice.noise.sqrt().float(), control.std(0, correction=0)
    if not schema.setpoints:
        free = free.minimum(model.practice.errors(before, control).square().mean(0).sqrt())
    is_randomised = bool(train.propensity.isfinite().all())

    found, observed = {}, [memory.features_of_slots[i] for i in model.numbers]
    steps = moves(model, train)
    curves = {name: response(model, train, move) for name, move in steps.items()}
    largest = torch.stack([own.mean(0).abs() for own in curves.values()]).amax(0)
    for name, move in steps.items():
        change = control[:, move.slots] - before[:, at.controls[move.slots, 0]]
        own, n_moves = curves[name], max(1, int((change.abs().sum(1) > 1e-3).sum()))
        # After few moves, the misfit of one action's effect can pass for another's effect.
        misfit = largest / (2 * n_moves**0.5)
        linear = _linear_response(model, weights, move, own.shape[1])
        clarity = _clarity(linear)
        peak = clarity.abs().argmax(0, keepdim=True)
        clarity, size, doubt = (v.gather(0, peak)[0] for v in (clarity, own.mean(0), misfit))
        is_clear = (clarity * size.sign() >= CLEAR) & (size.abs() > doubt)
        paid = _clarity(move.direction @ (weights[:, at.controls, n:].mT @ memory.inputs.write))

        share = float((free / spread)[move.slots].nan_to_num(0, 0).max().clamp(max=1))
        feedback, why = _clarity(reaction @ move.direction), None
        if not spread[move.slots].any():
            why = "fixed"
        elif share < LEAST_FREE:
            why = "feedback"
        elif not is_randomised and _mirrors(feedback, clarity):
            why = "mirror"
        elif not (is_clear.any() or (paid.abs() >= CLEAR).any()):
            why = None if share >= AMPLY_FREE and n_moves >= AMPLE_MOVES else "faint"
        responses = {
            f.name: _described(
                *(v[..., i] * unit for v in (own, linear, misfit)), bool(is_clear[i])
            )
            for i, f in enumerate(observed if why is None else [])
            for unit in [f.std / move.unit]
        }
        found[name] = Effect(
            learnable=why is None,
            reason=why and REASONS[why],
            free_share=share,
            step=move.label,
            responses=responses,
        )

    unexplained = (
        control
        - torch.nn.functional.pad(scaling(before), (0, 1), value=1.0) @ practice.mean.T.float()
    )
    alike = torch.corrcoef(unexplained.T).view(len(spread), -1).abs() > TOGETHER
    for name in [name for name, effect in found.items() if effect.reason == REASONS["mirror"]]:
        for other, effect in found.items():
            if effect.learnable and alike[steps[name].slots][:, steps[other].slots].any():
                effect.learnable, effect.reason, effect.responses = False, REASONS["tied"], {}
    return found


def _mirrors(feedback: Tensor, effect: Tensor) -> bool:
    """Whether the action seems to push the observation that drives it the way it was going.

    No working loop does. Both are [n], in standard errors.
    """
    if not len(feedback):
        return False
    driver = feedback.abs().argmax()
    return bool(
        feedback[driver].abs() >= CLEAR and effect[driver] * feedback[driver].sign() >= CLEAR
    )
