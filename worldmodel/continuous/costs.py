"""The constraints' costs in imagined steps."""

import torch
from torch import Tensor, nn

from worldmodel.continuous.memory import Memory
from worldmodel.continuous.payoffs import Formulas, exact
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.regressor import Regressor
from worldmodel.logs.schema import Schema
from worldmodel.training import minimise


class Costs(nn.Module):
    """[..., C] The constraints' costs. They come after the world model, so they have their own
    predictor."""

    def __init__(self, schema: Schema, memory: Memory, texts: list[str], train: Recording) -> None:
        super().__init__()
        is_exact = torch.tensor(exact(schema, memory, texts, train, train.cost), dtype=torch.bool)
        self.formulas = Formulas(schema, memory, [texts[i] for i in is_exact.nonzero()[:, 0]])
        self.order = (~is_exact).long().argsort(stable=True).argsort()
        self.predictor = None
        if not is_exact.all():
            inputs = memory.features(memory.applied(train.history, train.control))[train.acted]
            targets = train.cost[train.acted][:, ~is_exact]
            self.low = targets.nan_to_num(torch.inf).amin(0)
            self.predictor = predictor = Regressor(memory.size, targets.shape[1], 0, 32, 1)
            predictor.adapt(inputs, targets)

            def loss(rows: Tensor) -> Tensor:
                error = (predictor(inputs[rows]).mean - targets[rows].nan_to_num()) / predictor.unit
                return (error * targets[rows].isfinite()).square().mean()

            batches = torch.randint(len(inputs), (min(1000, 50 + len(inputs) // 40), 256))
            minimise(loss, batches.unbind(), predictor, 5e-3, 0.1)
        self.requires_grad_(False)

    def forward(self, inputs: Tensor, *sources: Tensor) -> Tensor:
        """From the features after the action [..., F], and the sources of `Formulas`."""
        costs = self.formulas(*sources)
        if self.predictor is not None:
            guess = self.predictor.expected(inputs.flatten(0, -2)).maximum(self.low)
            costs = torch.cat([costs, guess.unflatten(0, inputs.shape[:-1])], -1)
        return costs[..., self.order]
