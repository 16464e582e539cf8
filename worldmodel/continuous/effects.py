"""What each action does, and whether the logs can tell that apart from the feedback that set it."""

from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from worldmodel.continuous.linear import Posterior, Sums, solve
from worldmodel.continuous.model import ContinuousModel
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.regressor import MOST_ROWS, Scaling
from worldmodel.continuous.responses import (
    DRAWS,
    Response,
    describe,
    linear_response,
    moves,
    response,
)
from worldmodel.tuples import take

CLEAR = 4.0
"""Standard errors. A response is searched over many steps and columns, so two would not do."""
LEAST_FREE, AMPLY_FREE, AMPLE_MOVES, TOGETHER = 0.005, 0.25, 100, 0.5
REASONS = {
    "fixed": "It never moved in the training logs.",
    "feedback": "Feedback or a schedule explains almost all of its moves.",
    "faint": "It moved too little, apart from feedback, for any effect to show.",
    "mirror": "Its apparent effect is the one that feedback alone would produce, as when the "
    "controller saw more than the logs hold.",
    "tied": "It moves together with an action whose effect cannot be told from feedback.",
}


class Effect(BaseModel):
    """Of one action column."""

    learnable: bool
    reason: str | None
    free_share: float
    """The size of the moves that the history does not explain, over the column's deviation."""
    step: str
    responses: dict[str, Response]
    """Empty unless it is learnable."""

    @property
    def dead_time(self) -> float:
        """The steps before it shows in any observation."""
        return min((r.dead_time.value for r in self.responses.values() if r.dead_time), default=0)

    def summary(self) -> dict[str, Any]:
        """Without the curves."""
        return self.model_dump(exclude={"responses": {"__all__": {"mean", "low", "high"}}})


def _draws(found: Posterior, scaling: Scaling) -> Tensor:
    """[1 + DRAWS, F, O] The mean weights on unscaled features, then draws of them."""
    drawn = torch.nn.functional.pad(found.deviations(DRAWS), (0, 0, 0, 0, 1, 0))
    return (found.mean.T.float() + drawn)[:, :-1] * scaling.gain[:, None]


def _clarity(draws: Tensor) -> Tensor:
    """The first of [1 + DRAWS, ...], in standard errors. A few unstable draws do not count."""
    low, high = draws[1:].sort(0).values[[round(0.16 * DRAWS), round(0.84 * DRAWS)]]
    return (2 * draws[0] / (high - low)).nan_to_num(0, 0, 0)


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
        linear = linear_response(model, weights, move, own.shape[1])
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
            f.name: describe(
                own[..., i] * unit, linear[..., i] * unit, misfit[:, i] * unit, bool(is_clear[i])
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
