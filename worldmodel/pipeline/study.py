"""`worldmodel study calibration`: run the replications that are missing, then tabulate them all."""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import polars as pl
import torch
from matplotlib.figure import Figure

from worldmodel.errors import InputError
from worldmodel.pipeline.calibration import Job, replicate
from worldmodel.pipeline.folder import atomically
from worldmodel.progress import track

SIZES = {"sepsis": [3000, 1000], "icu-sepsis": [3000, 1000]}
LEARNED_EVERY = 4
"""A learned target costs as much as all the given ones together, so it gets fewer seeds."""
KEYS = ["process", "episodes", "target", "annotations"]


def jobs(seeds: int) -> list[Job]:
    """Seed by seed, so that a study that is stopped early is still balanced."""
    return [
        Job(process, episodes, learned, seed)
        for seed in range(seeds)
        for process, sizes in SIZES.items()
        for episodes in sizes
        for learned in ([False, True] if seed % LEARNED_EVERY == 0 else [False])
    ]


def _path(out: Path, job: Job) -> Path:
    return out / "replications" / f"{'-'.join(map(str, job))}.json"


def _run(job: Job, path: Path) -> None:
    torch.set_num_threads(1)
    os.environ["TQDM_DISABLE"] = "1"
    records = replicate(job)
    with atomically(path) as partial:
        partial.write_text(json.dumps(records))


def run_study(out: Path, seeds: int, workers: int | None = None) -> str:
    """Returns the table, which is also written to the folder with a figure."""
    if seeds < 1 or (workers is not None and workers < 1):
        raise InputError("--seeds and --workers must be 1 or more.")
    waiting = [job for job in jobs(seeds) if not _path(out, job).exists()]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        started = [pool.submit(_run, job, _path(out, job)) for job in waiting]
        try:
            for done in track(as_completed(started), "logs", total=len(started)):
                done.result()
        finally:
            pool.shutdown(cancel_futures=True)
    records = [record for job in jobs(seeds) for record in json.loads(_path(out, job).read_text())]
    table = tabulate(pl.DataFrame(records, infer_schema_length=None))
    with pl.Config(tbl_rows=-1, tbl_cols=-1, tbl_width_chars=300, float_precision=3):
        pl.Config.set_tbl_formatting("MARKDOWN").set_tbl_hide_column_data_types()
        text = str(table).split("\n", 1)[1]
    (out / "table.md").write_text(text + "\n", encoding="utf-8")
    _figure(table).savefig(out / "coverage.png", dpi=150)
    return text


def tabulate(records: pl.DataFrame) -> pl.DataFrame:
    """One row for each kind of replication. An estimate without an interval counts as a miss."""
    truth = pl.col("truth")

    def covered(name: str) -> pl.Expr:
        return truth.is_between(f"{name}_low", f"{name}_high").fill_null(False).mean()

    def width(name: str) -> pl.Expr:
        return (pl.col(f"{name}_high") - pl.col(f"{name}_low")).median()

    def rmse(name: str) -> pl.Expr:
        return ((pl.col(f"{name}_value") - truth) ** 2).mean().sqrt().alias(f"rmse_{name}")

    return (
        records.group_by(KEYS)
        .agg(
            *map(rmse, ("wdr", "oracle", "wis", "is", "c_pdis")),
            n=pl.len(),
            gain=(truth - pl.col("logged_truth")).mean(),
            better=(pl.col("verdict") == "better").mean(),
            covered=covered("wdr"),
            width=width("wdr"),
            covered_c_pdis=covered("c_pdis"),
            width_c_pdis=width("c_pdis"),
        )
        .select(*KEYS, pl.exclude(*KEYS, "^rmse_.*$"), "^rmse_.*$")
        .sort(KEYS)
    )


def _figure(table: pl.DataFrame) -> Figure:
    labels = [", ".join(map(str, row)) for row in table.select(KEYS).iter_rows()]
    figure = Figure(figsize=(8, 1 + 0.22 * len(labels)), layout="constrained")
    axes = figure.subplots()
    axes.plot(table["covered"], labels, "o", label="Interval covers the truth")
    axes.plot(table["better"], labels, "x", label="Called better")
    axes.axvline(0.95, color="grey", linewidth=0.8)
    axes.set(xlim=(-0.02, 1.02), xlabel="Share of replications")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2)
    return figure
