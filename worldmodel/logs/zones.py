"""Local clock times across a change to or from daylight saving."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

ZONES = [
    "Europe/London",
    "Europe/Berlin",
    "Europe/Athens",
    "America/New_York",
    "Australia/Sydney",
    "Pacific/Auckland",
]
"""One for each common rule. Only the differences between times matter, and not the offset."""
HOUR = 3600


def _in_zone(seconds: NDArray, zone: str, which: str) -> NDArray:
    clock = pl.Series((seconds * 1e6).round().astype(np.int64)).cast(pl.Datetime("us"))
    placed = clock.dt.replace_time_zone(zone, ambiguous=which, non_existent="null")  # type: ignore[arg-type]
    return (placed.dt.epoch("us") / 1e6).to_numpy()


def universal(seconds: NDArray, stream: NDArray, zone: str) -> NDArray:
    """From local times, in which each `stream` has at most one row at a time.

    The order of the rows tells the two passes of a repeated hour apart. The result is NaN where
    it cannot, since the stream is out of order, and where no such local time exists.
    """
    early, late = (_in_zone(seconds, zone, which) for which in ("earliest", "latest"))
    rows = pl.DataFrame({"time": seconds, "stream": stream, "twice": late > early})
    time, day = pl.col("time"), (pl.col("time") // (24 * HOUR))
    again, sorted_ = rows.select(
        again=(time <= time.cum_max().shift()).over("stream", "twice", day).fill_null(False),
        sorted=(time.filter(~pl.col("twice")).diff() >= 0).all().over("stream"),
    )
    return np.where((late > early) & ~sorted_.to_numpy(), np.nan, np.where(again, late, early))


def _oddities(seconds: NDArray, stream: NDArray) -> int:
    """Repeated times, and gaps of just an hour more than the usual step."""
    order = np.lexsort([seconds, stream])
    steps = np.diff(seconds[order])[np.diff(stream[order]) == 0]
    usual = np.median(steps) if len(steps) else 0
    return int((steps == 0).sum() + (np.abs(steps - usual - HOUR) < min(usual / 2, 60)).sum())


def mended(seconds: NDArray, stream: NDArray) -> tuple[NDArray, str | None]:
    """The times under the daylight-saving rule that explains their oddities, if one does."""
    best, found, fewest = seconds, None, _oddities(seconds, stream)
    for zone in ZONES if fewest else []:
        moved = universal(seconds, stream, zone)
        if np.isfinite(moved).all() and (count := _oddities(moved, stream)) < fewest:
            best, found, fewest = moved - (moved - seconds)[seconds.argmin()], zone, count
    return best, found
