"""The processes of one command. The first leads: it alone writes, and runs what is not shared."""

import logging
import os
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

from lightning import Trainer
from torch import distributed

from worldmodel.errors import InputError, TrainingError
from worldmodel.pipeline.fitting import LEFT_ALONE, quiet

PATIENCE = timedelta(days=7)
"""The others wait this long for the work that the first does alone."""


class Team:
    """Lightning starts the processes, or finds that torchrun or SLURM did."""

    def __init__(self, trainers: Iterable[Trainer], source: str) -> None:
        shared = [trainer for trainer in trainers if trainer.world_size > 1]
        if len({trainer.world_size for trainer in shared}) > 1:
            raise InputError(
                f"{source}: the stages that use several devices must all use as many. "
                "Set them once, in the top-level trainer section."
            )
        self.trainer, self.group = next(iter(shared), None), None
        self.leads = self.trainer is None or self.trainer.is_global_zero
        if not self.leads:  # Only the first speaks, unless another fails.
            logging.getLogger("worldmodel").setLevel(logging.ERROR)
            os.environ["TQDM_DISABLE"] = "1"

    def _share(self, order: Any = None) -> Any:
        assert self.trainer
        if self.group is None:
            strategy = self.trainer.strategy
            assert strategy.launcher
            with quiet():
                strategy.launcher.launch(strategy.setup_environment, trainer=self.trainer)
            self.group = distributed.new_group(backend="gloo", timeout=PATIENCE)
        try:
            distributed.broadcast_object_list(box := [order], 0, self.group)
        except RuntimeError:
            raise TrainingError(LEFT_ALONE) from None
        return box[0]

    def tell(self, order: Any) -> None:
        """Have the others join the leader in a stage."""
        self._share(order)

    def orders(self) -> Iterator[Any]:
        """What the leader tells this process."""
        return iter(self._share, None)

    def dismiss(self) -> None:
        if self.trainer and (self.group or self.is_waiting):
            self._share(None)

    @property
    def is_waiting(self) -> bool:
        """Whether the others were started by someone else, and so are there without an order."""
        strategy: Any = self.trainer and self.trainer.strategy
        return strategy.cluster_environment.creates_processes_externally
