"""One progress bar for a whole stage."""

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from worldmodel.progress import track


class StageBar(ProgressBar):
    """Counts updates, where Lightning's own bar would start again at each short epoch."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.hidden = name, False

    def disable(self) -> None:
        self.hidden = True

    def enable(self) -> None:
        self.hidden = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = trainer.estimated_stepping_batches
        self.bar = track(
            None,
            self.name,
            total=total,
            unit=" updates",
            disable=self.hidden or not trainer.is_global_zero,
        )

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self.bar.set_postfix(trainer.progress_bar_metrics, refresh=False)
        self.bar.update()

    def on_train_end(self, *_: object) -> None:
        self.bar.close()

    def on_exception(self, *_: object) -> None:
        if hasattr(self, "bar"):
            self.bar.close()
