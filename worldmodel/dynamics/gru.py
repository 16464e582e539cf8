"""A GRU over packed sequences, with its gradient written out.

On a CPU, autograd spends most of its time on the bookkeeping of some forty small operations a
step. Here a step takes ten, and all that does not recur is done once for every row.
"""

from typing import Any

import torch
from torch import Tensor

from worldmodel.products import products


class Recurrence(torch.autograd.Function):
    """The memory [N, M] after each row, from the rows' own part of the three gates [N, 3M].

    Rows are in packed order, and `sizes` counts those at each step. The equations are `nn.GRU`'s.
    """

    @staticmethod
    @products(repeated=False)
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]) -> Tensor:
        size, by_columns = weight.shape[1], weight.T.contiguous()
        recalled, gates = torch.empty_like(inputs), inputs[:, : 2 * size].clone()
        new, after = inputs[:, 2 * size :].clone(), inputs.new_empty(len(inputs), size)
        memory, before = inputs.new_zeros(sizes[0], size), []
        parts = recalled, *recalled.split(2 * size, 1), gates, *gates.chunk(2, 1), new, after
        for whole, for_gates, for_new, both, reset, keep, candidate, out in zip(
            *(part.split(sizes) for part in parts), strict=True
        ):
            before.append(memory := memory[: len(out)])
            torch.addmm(bias, memory, by_columns, out=whole)
            both.add_(for_gates).sigmoid_()
            memory = torch.lerp(candidate.addcmul_(reset, for_new).tanh_(), memory, keep, out=out)
        ctx.save_for_backward(weight, gates, new, recalled[:, 2 * size :], torch.cat(before))
        ctx.sizes = sizes
        return after

    @staticmethod
    @torch.autograd.function.once_differentiable
    @products(repeated=False)
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        weight, gates, new, for_new, before = ctx.saved_tensors
        reset, keep = gates.chunk(2, 1)
        through_new = (1 - keep) * (1 - new * new)
        local = [
            through_new * for_new * reset * (1 - reset),
            (before - new) * keep * (1 - keep),
            through_new * reset,
        ]
        recalled, slope = torch.stack(local, 1), slope.clone(memory_format=torch.contiguous_format)
        parts = slope, slope[:, None], recalled, recalled.flatten(1), keep
        steps = list(zip(*(part.split(ctx.sizes) for part in parts), strict=True))
        for step, (own, column, by_gate, flat, kept) in reversed(list(enumerate(steps))):
            by_gate.mul_(column)
            if step:
                steps[step - 1][0][: len(own)].addcmul_(own, kept).addmm_(flat, weight)
        recalled = recalled.flatten(1)
        inputs = torch.cat([recalled[:, : gates.shape[1]], slope * through_new], 1)
        return inputs, recalled.T @ before, recalled.sum(0), None
