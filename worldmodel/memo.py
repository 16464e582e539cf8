"""Keep what is derived from frozen weights, so that a rollout does not derive it at every step."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class Memo(Generic[Result]):
    """One result, kept until a tensor that it comes from is changed, moved or trained."""

    def __init__(self) -> None:
        self._key: list[tuple[int, int]] | None = None

    def __call__(self, compute: Callable[[], Result], *sources: Tensor) -> Result:
        if torch.compiler.is_exporting():
            # Traced tensors have no values, so an export follows one real step.
            return self._result if self._key else compute()
        if any(source.requires_grad or source.is_inference() for source in sources):
            self._key = None
            return compute()
        if (key := [(source.data_ptr(), source._version) for source in sources]) != self._key:
            with torch.inference_mode(False):
                self._result: Result = compute()
            # The storages are held, so that no other tensor can take their addresses.
            self._key, self._held = key, [source.detach() for source in sources]
        return self._result

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return Memo, ()
