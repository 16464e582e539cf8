"""Carry a stage on from its last epoch, exactly as if it had never stopped.

Lightning saves the weights, the optimiser and the loop. A stage also holds replay buffers,
imagined episodes and prices, so every attribute that has changed since `prepare` is saved too.
The file holds only tensors and plain values.
"""

import io
import logging
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor, nn

from controllers.continuous.base import Checkpoint
from controllers.continuous.limits import Reading
from controllers.lagrangian import Lagrangian, Prices
from controllers.transition import Transition
from worldmodel.continuous.memory import History
from worldmodel.continuous.rollout import Place
from worldmodel.devices import moved
from worldmodel.dynamics.encoder import State
from worldmodel.networks import Situation
from worldmodel.pipeline.folder import atomically

log = logging.getLogger(__name__)
SECONDS, QUICK = 10.0, 0.1
"""The least time between checkpoints. It grows with the time that one takes, beyond the second."""
TUPLES = {
    t.__name__: t for t in (Checkpoint, History, Place, Reading, Situation, State, Transition)
}
PACKAGES = ("worldmodel.", "controllers.", "evaluation.")


def _plain(value: Any) -> Any:
    """As tensors in built-in containers. Raises TypeError for anything else."""
    if value is None or isinstance(value, Tensor) or type(value) in (bool, int, float, str):
        return value.detach() if isinstance(value, Tensor) else value
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if type(value) is list:
        return [*map(_plain, value)]
    if TUPLES.get(type(value).__name__) is type(value):
        return type(value).__name__, [*map(_plain, value)]
    raise TypeError


def _rebuilt(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rebuilt(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return TUPLES[value[0]](*map(_rebuilt, value[1]))
    return [*map(_rebuilt, value)] if isinstance(value, list) else value


def _holders(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Every object of ours, or network, that can be reached from this one and can change."""
    is_ours = isinstance(value, nn.Module) or type(value).__module__.startswith(PACKAGES)
    is_frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    if id(value) in seen or is_frozen:
        return
    parts: Iterable[tuple[Any, Any]]
    if isinstance(value, dict | list | tuple):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
    elif is_ours and hasattr(value, "__dict__"):
        seen.add(id(value))
        yield path, value
        parts = sorted(vars(value).items())
    else:
        return
    for key, part in list(parts):
        yield from _holders(part, f"{path}/{key}", seen)


def _attributes(holder: Any) -> dict[str, Any]:
    own = {name: value for name, value in vars(holder).items() if not name.startswith("_")}
    if isinstance(holder, nn.Module):
        own |= dict(holder.named_parameters(recurse=False)) | dict(
            holder.named_buffers(recurse=False)
        )
    return own


class WholeFiles(TorchCheckpointIO):
    """A checkpoint appears whole or not at all, and a full disk is an OSError."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        torch.save(checkpoint, data := io.BytesIO())
        with atomically(Path(path)) as partial:
            partial.write_bytes(data.getbuffer())


class Resumable(Callback):
    def __init__(self, path: Path, module: LightningModule) -> None:
        self.path, self.module, self.due = path, module, time.monotonic() + SECONDS
        self.waiting: dict[str, Any] | None = None
        self.unchanged = {
            id(value): (value, value._version)
            for _, holder in _holders(module, "", set())
            for value in vars(holder).values()
            if isinstance(value, Tensor)
        }

    def found(self) -> Path | None:
        """The checkpoint to go on from, if there is a sound one."""
        if not self.path.exists():
            return None
        try:
            epoch = torch.load(self.path, "cpu", weights_only=True)["epoch"]
        except (OSError, EOFError, KeyError, RuntimeError, UnpicklingError):
            log.warning("%s is damaged, so its stage starts again.", self.path)
            return None
        log.info("Resuming after epoch %d.", epoch + 1)
        return self.path

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_last = trainer.should_stop or trainer.global_step >= trainer.estimated_stepping_batches
        if not is_last and trainer.strategy.broadcast((now := time.monotonic()) >= self.due):
            trainer.save_checkpoint(self.path, weights_only=False)
            self.due = now + SECONDS * max(1, (time.monotonic() - now) / QUICK)

    def state_dict(self) -> dict[str, Any]:
        holders: dict[str, dict[str, Any]] = {}
        for path, holder in _holders(self.module, "", set()):
            holders[path] = {}
            for name, value in _attributes(holder).items():
                if (old := self.unchanged.get(id(value))) and old[1] == value._version:
                    continue
                try:
                    holders[path][name] = _plain(value)
                except TypeError:
                    continue
            if isinstance(holder, Lagrangian):
                holders[path]["shape"] = [*holder.targets], holder.prices is not None
        return {"holders": holders, "random": torch.get_rng_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.waiting = state_dict

    @torch.no_grad()
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Restored only now, since a stage may do some of its work as training starts."""
        if self.waiting is None:
            return
        for path, holder in _holders(self.module, "", set()):
            saved, own = self.waiting["holders"].get(path, {}), _attributes(holder)
            if isinstance(holder, Lagrangian):
                watched, has_prices = saved.pop("shape")
                for cost in watched:
                    holder.watch(torch.arange(len(holder.unit)) == cost, updates=0)
                holder.prices = Prices(holder.unit, 0.0) if has_prices else None
            for name, value in saved.items():
                if isinstance(own.get(name), Tensor) and name not in vars(holder):
                    own[name].copy_(value)
                elif not name.startswith("_"):
                    vars(holder)[name] = moved(_rebuilt(value))
        torch.set_rng_state(self.waiting["random"])
        self.waiting = None
