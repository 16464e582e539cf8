"""Where tensors live. A stage runs with its device as the default, so its code names none."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

CPU = torch.device("cpu")
Value = TypeVar("Value")


def on(device: torch.device) -> AbstractContextManager[Any]:
    """New tensors are made on this device. That slows every operation, so only if it is needed."""
    return nullcontext() if device.type == torch.get_default_device().type == "cpu" else device


def moved(value: Value, device: torch.device | None = None) -> Value:
    """Tensors, also within containers and dataclasses, on this device or else the default one."""

    def move(part: Any) -> Any:
        if isinstance(part, Tensor):
            return part.to(device or torch.get_default_device())
        if isinstance(part, dict):
            return {key: move(own) for key, own in part.items()}
        if isinstance(part, list | tuple):
            return getattr(type(part), "_make", type(part))(map(move, part))
        if is_dataclass(part) and not isinstance(part, type):
            return replace(part, **{f.name: move(getattr(part, f.name)) for f in fields(part)})
        return part

    return move(value)


def seeded(seed: int) -> torch.Generator:
    return torch.Generator(torch.get_default_device()).manual_seed(seed)


def own_luck(device: torch.device, enabled: bool = True) -> AbstractContextManager[None]:
    """Afterwards the global random numbers are as they were."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [], enabled)


def can_look(values: Tensor) -> bool:
    """Whether a shortcut may depend on the values: not if that stalls a device, or in an export."""
    return values.is_cpu and not torch.compiler.is_exporting()
