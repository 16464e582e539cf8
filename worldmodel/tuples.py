"""Batches that are named tuples of tensors, each with a row for every member."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Batch = TypeVar("Batch", bound=tuple[Any, ...])


def combine(function: Callable[..., Tensor], *batches: Batch) -> Batch:
    """Apply a function to the matching tensors of named tuples, which may be nested."""
    parts = (
        function(*same) if isinstance(same[0], Tensor) else combine(function, *same)
        for same in zip(*batches, strict=True)
    )
    return type(batches[0])(*parts)


def take(batch: Batch, index: Tensor) -> Batch:
    """The rows of a batch at these indices."""
    return combine(lambda part: part.index_select(0, index), batch)


def put(batch: Batch, index: Tensor, other: Batch) -> Batch:
    """A copy of a batch, with the rows at these indices replaced by `other`."""
    return combine(lambda old, new: old.index_copy(0, index, new), batch, other)


def renew(batch: Batch, replaced: Tensor, fresh: Batch) -> Batch:
    """With the rows of `fresh` where `replaced` [B]. Counting those would stall a device.

    If `fresh` has fewer rows, each serves as many neighbours.
    """
    each, both = torch.arange(len(replaced)), join(batch, fresh)
    n_fresh = len(both[-1]) - len(each)
    return take(both, torch.where(replaced, len(each) + each * n_fresh // len(each), each))


def join(*batches: Batch) -> Batch:
    return combine(lambda *parts: torch.cat(parts), *batches)
