"""`export`: one step of the deployed policy as an ONNX graph. docs/deploying.md has its inputs."""

import json
import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from worldmodel import __version__
from worldmodel.continuous.policy import ContinuousPolicy
from worldmodel.errors import needing
from worldmodel.networks import pick
from worldmodel.policy import Policy


class Step(nn.Module):
    """The policy's state is one row of numbers, which is all zeros before the first step."""

    def __init__(self, policy: Policy | ContinuousPolicy) -> None:
        super().__init__()
        self.policy, self.first = policy, policy.start(1).history
        self.networks = nn.ModuleList(
            [policy.model, policy.rule] if isinstance(policy, Policy) else [policy.pilot]
        )
        self.sizes = [part.numel() for part in self.first] + [len(policy.schema.features)] * 2

    def forward(
        self, observation: Tensor, previous: Tensor, state: Tensor, random: Tensor
    ) -> tuple[Tensor, ...]:
        *parts, values, ever = state.split(self.sizes, 1)
        n, policy = state.shape[0], self.policy
        history: Any = type(self.first)(
            *(
                part.reshape(n, *first.shape[1:]).to(first.dtype) + first
                if first.numel()
                else first.new_zeros(n, *first.shape[1:])
                for part, first in zip(parts, self.first, strict=True)
            )
        )
        latest = torch.where(ever > 0, values, torch.nan)
        if isinstance(policy, Policy):
            history, latest, at, chances = policy.decide(history, latest, observation, previous)
            total, rulebook = chances.cumsum(-1), policy.model.guard.rulebook
            chosen = (total[:, :-1] <= random.float()[:, None] * total[:, -1:]).sum(-1)
            action, supported = rulebook.choices[chosen], pick(at.supported, chosen)
            broken = pick(rulebook.deadlocked(latest, previous), chosen)
        else:
            history, latest, (_, action, supported, _, broken) = policy.decide(
                history, latest, observation, previous
            )
            chances = (random[:, None] > -1).float()
        packed = [
            (part - first).reshape(n, first.numel()).double()
            for part, first in zip(history, self.first, strict=True)
            if first.numel()
        ]
        known = ~latest.isnan()
        after = torch.cat([*packed, torch.where(known, latest, 0.0), known.double()], 1)
        # With no lawful action there is no advice, where `act` raises.
        return action.masked_fill(broken[:, None], torch.nan), chances, supported & ~broken, after


def to_onnx(policy: Policy | ContinuousPolicy) -> bytes:
    with needing("onnx"):
        import onnxscript  # noqa: F401

    step, schema = Step(policy).eval(), policy.schema
    # An example of one row would fix the batch size at one.
    widths = (len(schema.features),), (len(schema.controls),), (sum(step.sizes),), ()
    example = tuple(torch.zeros(7, *width, dtype=torch.float64) for width in widths)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        step(*example)
        program = torch.onnx.export(
            step,
            example,
            input_names=["observation", "previous", "state", "random"],
            output_names=["action", "probabilities", "supported", "next_state"],
            dynamic_shapes=[{0: torch.export.Dim("batch")}] * len(example),
            verbose=False,
        )
    assert program
    assert not isinstance(program.model.graph.inputs[0].shape[0], int), "The batch size was fixed"  # type: ignore[index]
    words = {f.name: f.categories for f in schema.features if f.categories}
    described = {
        "observation": [f.name for f in schema.features],
        "action": [c.name for c in schema.controls],
        "categories": words | {c.name: c.values for c in schema.actions if c.is_text},
        "worldmodel": __version__,
    }
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold the paths of this installation.
    program.model.metadata_props.update({key: json.dumps(v) for key, v in described.items()})
    return program.model_proto.SerializeToString()
