"""What studies share: run the replications that are missing side by side, and write tables."""

import json
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple, TypeVar

import polars as pl
import torch
from filelock import FileLock
from matplotlib.figure import Figure

from worldmodel import __version__
from worldmodel.pipeline.config import Config
from worldmodel.pipeline.folder import RunFolder, atomically
from worldmodel.pipeline.runner import run_stages
from worldmodel.progress import track

Record = dict[str, Any]
Job = TypeVar("Job", bound=tuple[Any, ...])
QUIET = {f"{s}.trainer.enable_progress_bar": False for s in ("model", "controller", "finetune")}


class Options(NamedTuple):
    out: Path
    seeds: int | None
    workers: int | None
    gymic: Path | None


def _run(
    replicate: Callable[[Job, Options], list[Record]], job: Job, options: Options, path: Path
) -> None:
    torch.set_num_threads(1)
    os.environ["TQDM_DISABLE"] = "1"
    records = replicate(job, options)
    with atomically(path) as partial:
        partial.write_text(json.dumps(records))


def gather(
    replicate: Callable[[Job, Options], list[Record]], jobs: Sequence[Job], options: Options
) -> pl.DataFrame:
    """Every job's records. Each is kept in a file, so a study that was stopped resumes.

    Those of another version measured other code, and are not used.
    """
    paths = {
        job: options.out / "replications" / __version__ / f"{'-'.join(map(str, job))}.json"
        for job in jobs
    }
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        started = [
            pool.submit(_run, replicate, j, options, p) for j, p in paths.items() if not p.exists()
        ]
        try:
            for done in track(as_completed(started), "logs", total=len(started)):
                done.result()
        finally:
            pool.shutdown(cancel_futures=True)
    records = [record for path in paths.values() for record in json.loads(path.read_text())]
    return pl.DataFrame(records, infer_schema_length=None)


def shared_stages(
    config: Config, name: str, stages: list[str], table: pl.DataFrame, options: Options
) -> Path:
    """A run folder with these stages, which the first job to ask makes. Each notes its seconds."""
    folder = options.out / "stages" / __version__ / name
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".making"):
        for stage in stages:
            if stage not in RunFolder(folder).finished():
                started = time.perf_counter()
                run_stages(config, folder, stage, frame=table)
                (folder / f"{stage}.seconds").write_text(str(time.perf_counter() - started))
    return folder


def spread(values: Sequence[float]) -> str:
    """The mean over seeds, with their standard deviation and their number."""
    deviation = f" ± {stdev(values):.3f} ({len(values)})" if len(values) > 1 else ""
    return f"{mean(values):.3f}{deviation}"


def markdown(table: pl.DataFrame) -> str:
    with pl.Config(
        tbl_rows=-1,
        tbl_cols=-1,
        tbl_width_chars=-1,
        fmt_str_lengths=200,
        float_precision=3,
        tbl_formatting="MARKDOWN",
        tbl_hide_column_data_types=True,
        tbl_hide_dataframe_shape=True,
    ):
        return str(table).replace(" null ", "      ")


def publish(out: Path, tables: list[pl.DataFrame], figures: dict[str, Figure]) -> str:
    """Write `table.md` and the figures. Returns the tables as text."""
    text = "\n\n".join(map(markdown, tables))
    (out / "table.md").write_text(text + "\n", encoding="utf-8")
    for name, figure in figures.items():
        figure.savefig(out / f"{name}.png", dpi=150)
    return text
