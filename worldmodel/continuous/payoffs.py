"""Rewards and costs in imagined steps. An expression of the model's own columns is computed
exactly, and any other is predicted."""

import torch
from torch import Tensor

from worldmodel.continuous.memory import Memory
from worldmodel.continuous.recording import Recording
from worldmodel.errors import InputError
from worldmodel.logs.expressions import Expression
from worldmodel.logs.schema import Schema
from worldmodel.logs.sheets import plain


class Formulas:
    """Expressions of the latest values, the next ones, the action and the action before."""

    def __init__(self, schema: Schema, memory: Memory, texts: list[str]) -> None:
        self.expressions = [Expression.parse(text, "a reward or cost") for text in texts]
        self.places: dict[str, tuple[int, int, float, float]] = {}
        """For each name: its source among the four, its slot, and the slot's scale and offset."""
        for slot, f in enumerate(memory.features_of_slots):
            if not f.n_codes:
                self.places[plain(f"next_{f.name}")] = 1, slot, f.std, f.mean
                self.places[plain(f.name)] = 0, slot, f.std, f.mean
        for slot, lever in enumerate(schema.levers):
            self.places[plain(f"previous_{lever.name}")] = 3, slot, lever.std, lever.mean
            self.places[plain(lever.name)] = 2, slot, lever.std, lever.mean

    def one(self, expression: Expression, *sources: Tensor) -> Tensor:
        columns = {
            name: sources[source][..., slot] * scale + offset
            for name in expression.names
            for source, slot, scale, offset in [self.places[plain(name)]]
        }
        return expression(columns).float().expand(sources[0].shape[:-1])

    def __call__(self, *sources: Tensor) -> Tensor:
        """[..., expressions] Where the model leaves an expression's domain, the step pays none."""
        values = [self.one(expression, *sources)[..., None] for expression in self.expressions]
        return torch.cat([sources[0][..., :0], *values], -1).nan_to_num(0, 0, 0)


def exact(
    schema: Schema, memory: Memory, texts: list[str], logs: Recording, logged: Tensor
) -> list[bool]:
    """Which of these expressions the model's columns reproduce, given their values [N, K]."""
    formulas, history = Formulas(schema, memory, texts), logs.history
    sources = history.latest, logs.following, logs.control, history.controls[..., 0]

    def reproduces(expression: Expression, values: Tensor) -> bool:
        # A predicted number never equals anything.
        if expression.equated or set(map(plain, expression.names)) - set(formulas.places):
            return False
        try:
            error = (formulas.one(expression, *sources) - values)[logs.acted].abs()
        except InputError:
            return False
        size = values.abs().nanmean()
        return bool((error[error.isfinite()] <= 1e-2 * size).float().mean() > 0.9)

    return [reproduces(*pair) for pair in zip(formulas.expressions, logged.T, strict=True)]
