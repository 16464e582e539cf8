"""What every trained stage shares: the optimiser, logging, and the guard on the loss."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, distributed, nn

from worldmodel.devices import can_look
from worldmodel.errors import TrainingError

Metrics = dict[str, Tensor]


def warm_then_cool(progress: float) -> float:
    """The learning rate's factor: up over the first 3% of training, then down a cosine to zero."""
    return min(1.0, 0.05 + progress / 0.03) * (1 + math.cos(math.pi * min(1.0, progress))) / 2


def adamw(
    parameters: Iterable[nn.Parameter], learning_rate: float, weight_decay: float
) -> torch.optim.AdamW:
    """AdamW that leaves biases undecayed, since they hold the base rates."""
    trained = [p for p in parameters if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=learning_rate, betas=(0.9, 0.99), fused=True)


def minimise(
    loss: Callable[[Any], Tensor],
    batches: Collection[Any],
    network: nn.Module,
    learning_rate: float,
    weight_decay: float,
    clip: float | None = None,
) -> None:
    """Fit a small helper network, with one update for each of the batches."""
    optimizer = adamw(network.parameters(), learning_rate, weight_decay)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: warm_then_cool(i / len(batches))
    )
    with torch.enable_grad():
        for batch in batches:
            optimizer.zero_grad()
            loss(batch).backward()
            if clip:
                nn.utils.clip_grad_norm_(network.parameters(), clip)
            optimizer.step()
            schedule.step()


@torch.no_grad()
def follow(slow: nn.Module, fast: nn.Module, rate: float) -> None:
    """Move one network's weights this share of the way to another's."""
    torch._foreach_lerp_(list(slow.parameters()), list(fast.parameters()), rate)


def require_finite(values: Iterable[Tensor], what: str) -> None:
    if not all(value.isfinite().all() for value in values):
        raise TrainingError(
            f"{what} is not finite, so the stage stopped and saved nothing. "
            "Lower the stage's learning_rate, or look for extreme values in the reward."
        )


class Stage(LightningModule):
    """A stage draws its own batches from tensors. An epoch is `updates_per_epoch` updates."""

    EPOCHS = 1
    """The default of `trainer.max_epochs`."""

    def __init__(self, learning_rate: float, weight_decay: float) -> None:
        super().__init__()
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.updates_per_epoch, self._rank, self._processes = 1, 0, 1
        self._validated_at: int | None = None

    def join(self, rank: int, processes: int) -> None:
        """Be one of several processes that share each batch. It comes before `prepare`."""
        self._rank, self._processes = rank, processes

    def share_of(self, size: int) -> int:
        """This process's part of a batch of this size."""
        return math.ceil(size / self._processes)

    def shard(self, indices: Tensor) -> Tensor:
        """Those that this process draws from, and no other unless they are too few."""
        return indices[self._rank % len(indices) :: self._processes]

    @torch.no_grad()
    def agree_on(self, network: nn.Module) -> None:
        """Take the first process's weights, after a change that no shared gradient made."""
        for weights in network.state_dict().values() if self._processes > 1 else ():
            if weights.numel():
                distributed.broadcast(weights, 0)

    def loss(self) -> tuple[Tensor, Metrics]:
        """The loss of a fresh batch, and figures to log."""
        raise NotImplementedError

    def whole_loss(self) -> tuple[Tensor, Metrics]:
        """`loss`, with whatever a base class trains beside it."""
        return self.loss()

    def validate(self) -> Metrics:
        """Figures from the validation split."""
        raise NotImplementedError

    @property
    def progress(self) -> float:
        """From 0 to 1 over the fit."""
        return self.global_step / max(1, self.trainer.estimated_stepping_batches)

    def train_dataloader(self) -> range:
        return range(self.updates_per_epoch)

    def val_dataloader(self) -> range:
        return range(1)

    def on_train_epoch_start(self) -> None:
        if self._processes > 1:  # They were prepared alike, and must draw different batches.
            torch.manual_seed(int(torch.randint(2**31, ())) + self._rank)

    def training_step(self, batch: int) -> Tensor:
        loss, metrics = self.whole_loss()
        # Logging costs more than a small update does, so it is skipped unless it will be written.
        is_logged = self.trainer._logger_connector.should_update_logs
        if is_logged or can_look(loss):
            require_finite([loss], f"The loss at update {self.global_step + 1}")
        if is_logged:
            self.log("train/loss", loss, prog_bar=True)
            self.log_dict({f"train/{name}": value for name, value in metrics.items()})
        return loss

    def validation_step(self, batch: int) -> None:
        with torch.autocast(self.device.type, enabled=False):  # As the model will be used.
            metrics = {f"validation/{name}": value for name, value in self.validate().items()}
        self.log_dict(metrics, batch_size=1)
        self._validated_at = self.global_step

    def validate_last(self) -> None:
        """Validate the final weights, if a limit on steps stopped the fit between validations."""
        if self._validated_at != self.global_step:
            self.validate()

    def on_train_end(self) -> None:
        require_finite(self.parameters(), "A trained weight")

    def configure_gradient_clipping(self, optimizer: Any, *_: Any, **__: Any) -> None:
        """Lightning will not clip for a fused optimiser in mixed precision, but none is scaled."""
        kind = self.trainer.gradient_clip_algorithm or GradClipAlgorithmType.NORM
        Precision().clip_gradients(optimizer, self.trainer.gradient_clip_val or 0, kind)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = adamw(self.parameters(), self.learning_rate, self.weight_decay)
        total = max(1, self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: warm_then_cool(i / total))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
