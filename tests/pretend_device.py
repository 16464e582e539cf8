"""A device that keeps its numbers on the CPU, but is as strict as CUDA and notes each stall.

Importing it registers the device for the whole process, so tests use it from another.
"""

import functools
import traceback
from collections import defaultdict

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("pretend")
torch.pretend.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
torch._C._set_only_lift_cpu_tensors(True)
DEVICE, aten = torch.device("pretend", 0), torch.ops.aten
COPIES = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.bincount, aten._unique2, aten.equal}
WAITS |= {aten.masked_select, aten.repeat_interleave, aten._linalg_check_errors}
PRODUCTS = {aten.mm, aten.mv, aten.bmm, aten.dot, aten.addmm}
generators, watching = {}, []
stalls = defaultdict(set)
"""Where the host had to wait for the device, within each function that is watched."""


class Held(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = inner.shape, inner.stride(), inner.storage_offset()
        held = cls._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=DEVICE)
        held.inner = inner
        return held

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})

    def data_ptr(self):
        return self.inner.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert a device tensor to numpy")
        return self.detach().cpu().numpy()

    def __deepcopy__(self, memo):
        copy = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy

    def __format__(self, form):
        return format(self.cpu(), form)


def _stall():
    if watching:
        frames = [f for f in traceback.extract_stack() if "site-packages" not in f.filename]
        place = next(f for f in reversed(frames) if f.filename != __file__)
        is_kept = any(frame.filename.endswith("memo.py") for frame in frames)
        stalls[watching[-1]].add("memo" if is_kept else f"{place.filename}:{place.lineno}")


def _check(function, args, kwargs, tensors):
    kind, here = function.overloadpacket, [t for t in tensors if not isinstance(t, Held)]
    if kind in INDEXING:
        indices = [index for index in args[1] if index is not None]
        here = [t for t in here if not any(t is index for index in indices)]
        if any(index.dtype == torch.bool or not isinstance(index, Held) for index in indices):
            _stall()
    if kind not in COPIES and any(tensor.ndim for tensor in here):
        raise RuntimeError(f"{function}: expected all tensors to be on the same device")
    if kind in PRODUCTS and not tensors[-1].is_floating_point():
        raise RuntimeError(f"{function} takes no integers on a device")
    if (generator := kwargs.get("generator")) and generator._cdata not in generators:
        raise RuntimeError(f"{function}: expected a generator of the device")
    if kind in WAITS:
        _stall()


def _run(function, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    was_held, wanted = any(isinstance(t, Held) for t in tensors), kwargs.get("device")
    is_held = was_held if wanted is None else wanted.type == DEVICE.type
    if not (was_held or is_held):
        return function(*args, **kwargs)
    _check(function, args, kwargs, tensors)
    if function.overloadpacket in COPIES and was_held != is_held and not kwargs.get("non_blocking"):
        _stall()
    inner = tree_map(lambda part: part.inner if isinstance(part, Held) else part, (args, kwargs))
    result = function(*inner[0], **inner[1] | ({"device": torch.device("cpu")} if wanted else {}))
    if not is_held or (function is aten.copy_.default and not isinstance(args[0], Held)):
        return result
    if result is None:
        return None
    if function._schema.is_mutable and torch.Tag.inplace_view not in function.tags:
        return kwargs.get("out", args[0])
    held = tree_map(lambda part: Held(part) if isinstance(part, torch.Tensor) else part, result)
    return return_and_correct_aliasing(function, args, kwargs, held)


class Present(TorchDispatchMode):
    """Within it, tensors can be made on the device."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        if torch.device(device).type == DEVICE.type:
            generators[self._cdata] = self


def gru_cell(row, memory, read, recall, read_bias, recall_bias):
    """Torch would look for a kernel of the device's own."""
    *given, new = torch.nn.functional.linear(row, read, read_bias).chunk(3, 1)
    *recalled, for_new = torch.nn.functional.linear(memory, recall, recall_bias).chunk(3, 1)
    reset, keep = ((a + b).sigmoid() for a, b in zip(given, recalled, strict=True))
    return (new + reset * for_new).tanh().lerp(memory, keep)


torch.Generator, torch.gru_cell = Generator, gru_cell


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


class Strategy(SingleDeviceStrategy):
    def __init__(self):
        super().__init__(DEVICE)

    def teardown(self):
        """Real tensors move to the CPU and back in place, which these cannot."""


def watch(owner, name):
    """Note the stalls in calls to this function."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def watched(*args, **kwargs):
        watching.append(name)
        try:
            return function(*args, **kwargs)
        finally:
            watching.pop()

    setattr(owner, name, watched)
