"""Which library multiplies matrices on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch


@contextmanager
def _products_may_round_to(precision: str) -> Iterator[None]:
    backend = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    usual, backend.fp32_precision = backend.fp32_precision, precision
    try:
        yield
    finally:
        backend.fp32_precision = usual


@cache
def _onednn_is_exact() -> bool:
    matrix = torch.linspace(1, 99, 64 * 64, device="cpu").view(64, 64).sin()
    exact = matrix.double() @ matrix.double()
    with _products_may_round_to("bf16"), torch.autocast("cpu", enabled=False):
        return bool((matrix @ matrix - exact).abs().max() < 1e-5 * exact.abs().max())


@contextmanager
def products(repeated: bool) -> Iterator[None]:
    """Choose it by whether the products' shapes are `repeated`.

    oneDNN is twice as fast as MKL on AMD's processors, but takes a millisecond to meet a new
    shape. Torch turns to it only if allowed to round to bfloat16, and oneDNN takes that leave
    only on Intel's AMX. So it is used where a trial shows that nothing was rounded.
    """
    is_faster = repeated and torch.get_default_device().type == "cpu" and _onednn_is_exact()
    with _products_may_round_to("bf16" if is_faster else "none"):
        yield
