"""`worldmodel annotate`: a table of the annotations that would narrow the intervals most."""

import logging
import tempfile
from pathlib import Path

import polars as pl
import torch
from torch import Tensor

from evaluation.requests import log_need, most_needed
from worldmodel import saved
from worldmodel.errors import InputError
from worldmodel.logs.annotations import as_text
from worldmodel.logs.config import DataConfig
from worldmodel.logs.reading import Logs
from worldmodel.pipeline import sources
from worldmodel.pipeline.config import Config
from worldmodel.pipeline.examination import held_out
from worldmodel.pipeline.folder import RunFolder, atomically, refuse_existing

log = logging.getLogger(__name__)


def write_requests(config: Config, folder: Path, count: int, path: Path, overwrite: bool) -> None:
    if config.data.is_continuous:
        raise InputError(f"{config.source}: annotations need episodes, and discrete actions.")
    if config.data.time is None:
        raise InputError(f"{config.source}: annotations are matched by time, so give data.time.")
    if count < 1 or path.suffix.lower() != ".csv":
        raise InputError("annotate needs a --count of 1 or more, and an --out that ends in .csv.")
    refuse_existing(path, overwrite)
    saved.load_run(folder)
    logs = sources.read(config)
    if RunFolder(folder).record()["provenance"]["data_hash"] != logs.digest():
        raise InputError(f"{logs.table.source} has changed since {folder} was trained. Run again.")
    given = sources.given_policy(config, logs)
    with torch.no_grad(), torch.random.fork_rng([]), tempfile.TemporaryDirectory() as scratch:
        examiner, target = held_out(config, logs, given, folder, Path(scratch))
        need = log_need(examiner.logs, examiner.policy(target), examiner.behaviour)
    table = requests(logs, config.data, *most_needed(examiner.logs, need, logs.annotations, count))
    with atomically(path) as partial:
        as_text(table).write_csv(partial, include_bom=True)
    short = " No other annotation would narrow an interval." if len(table) < count else ""
    log.info("Wrote %d requests to %s.%s", len(table), path, short)


def requests(logs: Logs, data: DataConfig, decision: Tensor, action: Tensor) -> pl.DataFrame:
    """The annotation table with `value` empty, then what was seen. No outcome is shown."""
    assert data.episode is not None
    assert data.time
    acted, seen = (rows[decision.numpy()] for rows in (logs.timeline.acted, logs.timeline.seen))
    columns = {
        **{name: logs.table.raw(name)[acted] for name in (data.episode, data.time)},
        **logs.schema.decode_actions(action),
        "value": pl.Series([None] * len(acted), dtype=pl.Float64),
    }
    return pl.DataFrame(columns | {f"seen_{n}": column[seen] for n, column in logs.columns.items()})
