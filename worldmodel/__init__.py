"""Learn a controller from logs, and say honestly whether it beats current practice.

Imports are deferred, so that the command line starts at once and a deployed policy does not load
the training code.
"""

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from worldmodel.errors import InputError, TrainingError

if TYPE_CHECKING:
    from worldmodel.continuous.saved import ContinuousRun
    from worldmodel.saved import Run

__version__ = "0.6.0"
__all__ = ["InputError", "TrainingError", "load", "run"]


def load(folder: str | PathLike[str]) -> "Run | ContinuousRun":
    """Open a run folder. Its `policy` is that of the last finished stage."""
    from worldmodel.saved import open_run

    return open_run(Path(folder))


def run(
    config: str | PathLike[str] | Mapping[str, Any] = "sepsis",
    data: Any = None,
    *,
    out: str | PathLike[str],
    seed: int | None = None,
    overwrite: bool = False,
    policy: Callable[[Any], Any] | None = None,
) -> "Run | ContinuousRun":
    """Run every stage into `out`, as `worldmodel run` does, and open the result.

    Args:
        config: A YAML file, a preset's name, or the same keys as a dictionary.
        data: A pandas or polars frame to read in place of `data.path`.
        out: The run folder.
        seed: Replaces the config's seed.
        overwrite: Replace finished stages.
        policy: A policy to judge in place of learning one. From a polars frame of decisions, it
            gives each action's probability at each.
    """
    from worldmodel.pipeline.config import load_config
    from worldmodel.pipeline.runner import run_stages

    overrides = {} if seed is None else {"seed": seed}
    run_stages(
        load_config(config, overrides), Path(out), overwrite=overwrite, frame=data, policy=policy
    )
    return load(out)
