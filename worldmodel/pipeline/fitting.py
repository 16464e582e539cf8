"""Each trained stage's section becomes a module and a trainer through LightningCLI."""

import logging
import re
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from controllers import BaseController, DoubleDQN, continuous
from controllers.finetune import FineTune
from worldmodel.continuous import training
from worldmodel.devices import own_luck
from worldmodel.dynamics.training import FitModel
from worldmodel.errors import InputError, TrainingError
from worldmodel.pipeline import hardware
from worldmodel.pipeline.checkpoints import Resumable, WholeFiles
from worldmodel.pipeline.config import Config, read_yaml
from worldmodel.training import Stage

MODULES: dict[str, tuple[type[Stage], type[Stage]]] = {
    "model": (FitModel, FitModel),
    "controller": (BaseController, DoubleDQN),
    "finetune": (FineTune, FineTune),
}
"""The class that each stage's module must extend, and the default."""
CONTINUOUS_MODULES: dict[str, tuple[type[Stage], type[Stage]]] = {
    "model": (training.FitModel, training.FitModel),
    "controller": (continuous.ContinuousController, continuous.Backprop),
    "finetune": (continuous.FineTune, continuous.FineTune),
}
TRAINER = {
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "gradient_clip_val": 1.0,
}
LOGGERS = "lightning.pytorch", "lightning.fabric"
PEER_LOST = re.compile("(closed|reset) by peer|Broken pipe")
LEFT_ALONE = "Another process stopped. Finished stages are kept."
NOISE = re.compile(
    r'^(Parser key "model"|Does not validate|Subtypes|Errors|Given value|For further|1 validation'
    r"|Problem with given)|NoneType"
)


@contextmanager
def quiet() -> Iterator[None]:
    """Without Lightning's banners, or its advice on features that the stages do not use."""
    levels = {own: own.level for own in map(logging.getLogger, LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            warnings.filterwarnings("ignore", ".*LeafSpec.* is deprecated")
            warnings.filterwarnings("ignore", "GPU available but not used")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


class Fitting:
    """One stage's module and trainer. Building it checks the section, and trains nothing."""

    checkpoint: Path | None = None
    """Where `fit` saves its progress, and looks for that of a fit that was stopped."""

    def __init__(
        self,
        stage: str,
        section: dict[str, Any],
        source: str,
        out: Path,
        name: str | None = None,
        is_continuous: bool = False,
        runs_on: dict[str, Any] | None = None,
    ) -> None:
        """`runs_on` holds settings of the trainer for the section's own to replace."""
        base, default = (CONTINUOUS_MODULES if is_continuous else MODULES)[stage]
        settings = dict(section)
        class_path = settings.pop("class_path", f"{default.__module__}.{default.__name__}")
        trainer, init_args = (settings.pop(key, None) or {} for key in ("trainer", "init_args"))
        if not (isinstance(trainer, dict) and isinstance(init_args, dict)):
            raise InputError(
                f"{source}: {stage}.trainer and {stage}.init_args hold keys and values."
            )
        logger = {
            "class_path": "lightning.pytorch.loggers.TensorBoardLogger",
            "init_args": {
                "save_dir": str(out / "tensorboard"),
                "name": name or stage,
                "default_hp_metric": False,
            },
        }
        bar = {
            "class_path": "worldmodel.pipeline.progress_bar.StageBar",
            "init_args": {"name": name or stage},
        }
        epochs = -1 if "max_steps" in trainer else default.EPOCHS
        defaults = TRAINER | {"max_epochs": epochs, "logger": logger}
        if trainer.get("enable_progress_bar", True):
            defaults["callbacks"] = [bar]
        given = hardware.settled((runs_on or {}) | trainer)
        self.runs_on = {key: given[key] for key in hardware.KEYS}
        module = {"class_path": class_path, "init_args": init_args | settings}
        try:
            with quiet():
                cli = LightningCLI(
                    base,
                    subclass_mode_model=True,
                    args={"model": module, "trainer": defaults | given},
                    run=False,
                    save_config_callback=None,
                    seed_everything_default=False,
                    auto_configure_optimizers=False,
                    parser_kwargs={"exit_on_error": False},
                )
        except (ArgumentError, MisconfigurationException, ValueError, TypeError) as error:
            raise InputError(f"{source}, section {stage}: {_one_line(error)}") from None
        self.module: Any = cli.model
        self.trainer = cli.trainer
        takes_mixed = stage == "model" and not is_continuous
        hardware.refuse_unsupported(self.trainer, takes_mixed, f"{source}, section {stage}")
        self.device = self.trainer.strategy.root_device
        self.module.join(self.trainer.global_rank, self.trainer.world_size)
        limits = [
            n for n in (self.trainer.max_epochs, self.trainer.max_steps) if n not in (None, -1)
        ]
        if not limits or 0 in limits or self.trainer.limit_train_batches == 0:
            raise InputError(
                f"{source}, section {stage}: the learning rate needs an end to cool towards. "
                "Set trainer.max_epochs or trainer.max_steps to 1 or more."
            )
        resolved = read_yaml(cli.parser.dump(cli.config), source)["model"]
        self.resolved = {
            "class_path": resolved["class_path"],
            **resolved.get("init_args", {}),
            "trainer": {"max_epochs": epochs} | trainer,
        }

    def fit(self) -> None:
        handler, earlier = signal.getsignal(signal.SIGINT), None
        if self.checkpoint:
            self.trainer.callbacks.append(resumable := Resumable(self.checkpoint, self.module))  # type: ignore[attr-defined]
            self.trainer.strategy.checkpoint_io, earlier = WholeFiles(), resumable.found()
        # Processes draw apart while they train, and go on alike afterwards.
        with quiet(), own_luck(self.device, enabled=self.trainer.world_size > 1):
            try:
                self.trainer.fit(self.module, ckpt_path=earlier, weights_only=True)
                self.module.to(self.device)  # Lightning leaves it on the CPU.
            except RuntimeError as error:
                if self.trainer.world_size > 1 and PEER_LOST.search(str(error)):
                    raise TrainingError(LEFT_ALONE) from None
                raise
            except SystemExit:
                # Lightning turns an interrupt into an exit, which would close a notebook's kernel.
                signal.signal(signal.SIGINT, handler)
                raise KeyboardInterrupt from None


def check_sections(config: Config, out: Path = Path()) -> dict[str, Fitting]:
    common = config.data.is_continuous, config.trainer.model_dump(exclude_none=True)
    return {s: Fitting(s, getattr(config, s), config.source, out, None, *common) for s in MODULES}


def _one_line(error: Exception) -> str:
    """The cause in a parser's message, without its list of the types that it tried."""
    lines = (line.strip(" -") for line in str(error).splitlines())
    cause = " ".join(line for line in lines if not NOISE.search(line))
    cause = re.sub(r'Parser key "(.*?)"', r"\1", re.sub(r" \[type=.*?\]", "", cause))
    return f"{cause.rstrip('.')}. docs/config.md lists the keys and their values."
