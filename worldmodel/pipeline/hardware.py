"""What a trainer runs on: its settings, and the ones that the stages cannot honour."""

from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher

from worldmodel.errors import InputError

KEYS = ("accelerator", "devices", "num_nodes", "strategy")


def settled(given: dict[str, Any]) -> dict[str, Any]:
    """Trainer settings, with a value for each of the KEYS."""
    own = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto"} | given
    if own["accelerator"] == "auto":  # Lightning would also take Apple's MPS.
        own["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    if own["devices"] in ("auto", -1):
        own["devices"] = 1 if own["accelerator"] == "cpu" else torch.cuda.device_count() or "auto"
    n = len(own["devices"]) if isinstance(own["devices"], list) else own["devices"]
    if own["strategy"] in ("auto", "ddp"):
        # Which weights an update trains depends on the limits that bind.
        is_shared = (n, own["num_nodes"]) != (1, 1)
        own["strategy"] = "ddp_find_unused_parameters_true" if is_shared else "auto"
    return own


def alone(trainer: Trainer, given: dict[str, Any]) -> dict[str, Any]:
    """The same settings, for only this process of the trainer's."""
    if trainer.world_size == 1:
        return given
    index = trainer.strategy.root_device.index
    return given | {"devices": 1 if index is None else [index], "num_nodes": 1, "strategy": "auto"}


def refuse_unsupported(trainer: Trainer, takes_mixed: bool, place: str) -> None:
    strategy = trainer.strategy
    if strategy.root_device.type == "mps":
        raise InputError(f"{place}: MPS lacks double precision. Set trainer.accelerator to cpu.")
    if not isinstance(strategy, SingleDeviceStrategy) and (
        type(strategy) is not DDPStrategy or isinstance(strategy.launcher, _MultiProcessingLauncher)
    ):
        raise InputError(f"{place}: the only strategy for several devices is ddp. Leave it out.")
    if trainer.precision not in ("32-true", *["bf16-mixed"] * takes_mixed):
        raise InputError(
            f"{place}: remove trainer.precision. Only the model of discrete actions takes another, "
            "bf16-mixed: the values of actions differ by less than it can tell."
        )
