"""Minari data sets and D4RL-style arrays, as tables."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from worldmodel.errors import InputError, needing
from worldmodel.logs.sheets import Sheet

MINARI_KEYS = ("observations", "actions", "rewards", "terminations")
MOST_VALUES = 2000


def _columns(source: str, name: str, values: Any) -> Iterator[tuple[str, NDArray]]:
    """Each number of a step, named by its key and then its position."""
    if isinstance(values, Mapping | tuple):
        for key, part in values.items() if isinstance(values, Mapping) else enumerate(values):
            yield from _columns(source, f"{name}_{str(key).removeprefix('_index_')}", part)
        return
    if np.prod(np.shape(values)[1:]) > MOST_VALUES:
        raise InputError(
            f"{source}: {name} has over {MOST_VALUES:,} numbers a step, as an image has."
        )
    flat = np.asarray(values).reshape(len(values), -1)
    if flat.shape[1] == 1:
        yield name, flat[:, 0]
    else:
        yield from ((f"{name}_{i}", column) for i, column in enumerate(flat.T))


def _require(source: str, arrays: Any, keys: Iterable[str]) -> None:
    for key in keys:
        if key not in arrays:
            raise InputError(
                f"{source}: there is no array {key!r}. It has: {', '.join([*arrays][:20])}."
            )


def flat_sheet(source: str, arrays: Mapping[str, Any]) -> Sheet:
    """D4RL and d3rlpy: an episode runs up to each step that is `terminals` or `timeouts`."""
    _require(source, arrays, ("observations", "actions", "rewards", "terminals"))
    ended = np.asarray(arrays["terminals"]).ravel() > 0
    stops = ended | (np.asarray(arrays.get("timeouts", ended)).ravel() > 0)
    episode: NDArray = np.cumsum(stops) - stops
    columns = {
        "episode": episode,
        "step": np.arange(len(stops)) - np.searchsorted(episode, episode),
    }
    for name, key in (("obs", "observations"), ("action", "actions"), ("reward", "rewards")):
        columns |= _columns(source, name, arrays[key])
    cells = pl.DataFrame(columns | {"terminated": ended})
    return Sheet(source, cells.columns, cells, first_row=1, timing="observe_then_act")


def episodes_sheet(source: str, episodes: Iterable[Mapping[str, Any]]) -> Sheet:
    """Minari: a row holds an observation with the action that led to it, so the last is kept."""
    seen, done = [], []
    for episode in episodes:
        _require(source, episode, MINARI_KEYS)
        seen.append(dict(_columns(source, "obs", episode["observations"])))
        keys = zip(("action", "reward", "terminated"), MINARI_KEYS[1:], strict=True)
        done.append({n: v for name, key in keys for n, v in _columns(source, name, episode[key])})
    if not seen:
        raise InputError(f"{source}: the data set has no episodes.")
    lengths = np.array([len(own["reward"]) + 1 for own in done])
    step = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    before = pl.Series(np.cumsum(step > 0) - 1).set(pl.Series(step == 0), None)
    columns = {"episode": np.repeat(np.arange(len(seen)), lengths), "step": step}
    columns |= {name: np.concatenate([own[name] for own in seen]) for name in seen[0]}
    acted = pl.DataFrame({name: np.concatenate([own[name] for own in done]) for name in done[0]})
    cells = pl.DataFrame(columns).hstack(acted.select(pl.all().gather(before)))
    return Sheet(source, cells.columns, cells, first_row=1, timing="same_window")


def read_arrays(path: Path) -> Sheet:
    if path.suffix.lower() == ".npz":
        with np.load(path) as arrays:
            return flat_sheet(str(path), arrays)
    with needing("arrays"):
        import h5py

    with h5py.File(path) as file:
        names = sorted((n for n in file if n.startswith("episode_")), key=lambda n: (len(n), n))
        return (
            episodes_sheet(str(path), (file[n] for n in names))
            if names
            else flat_sheet(str(path), file)
        )
