"""Where a config's logs come from: a table, or a built-in process."""

import logging
from pathlib import Path
from typing import Any

from worldmodel.errors import InputError
from worldmodel.logs.reading import Logs, read_logs
from worldmodel.pipeline.config import Config
from worldmodel.pipeline.folder import atomically

log = logging.getLogger(__name__)


def read(config: Config, frame: Any = None) -> Logs:
    """Simulated logs are a table like any other, and pass through the same reader."""
    seed = config.seed or 0
    if frame is None and config.data.path is None and config.process:
        frame = config.process.simulate(seed)
    return read_logs(config.data, seed, frame)


def write_simulated(config: Config, path: Path, overwrite: bool) -> None:
    if config.process is None:
        raise InputError(f"{config.source}: simulate needs a preset, or a `process` section.")
    if (suffix := path.suffix.lower()) not in (".csv", ".parquet"):
        raise InputError(f"{path}: end the file's name with .csv or .parquet.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or add --overwrite.")
    table = config.process.simulate(config.seed or 0)
    with atomically(path) as partial:
        (table.write_csv if suffix == ".csv" else table.write_parquet)(partial)
    log.info(
        "Wrote %s episodes in %s rows to %s",
        f"{config.process.episodes:,}",
        f"{len(table):,}",
        path,
    )
