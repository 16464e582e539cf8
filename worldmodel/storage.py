"""The files of a run folder: tensors and plain values. Reading one runs no code from it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruamel.yaml import YAMLError
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from worldmodel.devices import moved
from worldmodel.errors import InputError
from worldmodel.guardian import Guard, Guardian, coordinates
from worldmodel.logs.rulebook import Rulebook
from worldmodel.logs.schema import Schema
from worldmodel.support import SCORES

DISCRETE, CONTINUOUS = 2, 3
"""The formats of `model.json` that are written. Every other file is still of format 1."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        RuntimeError,
        SafetensorError,
        YAMLError,
    ) as error:
        raise InputError(
            f"{path}: missing or damaged. Restore it, or run its stage again with --overwrite."
        ) from error


def write_json(path: Path, values: dict[str, Any]) -> None:
    text = json.dumps({"format": 1} | values, indent=2, allow_nan=False)
    path.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        values = json.loads(path.read_text(encoding="utf-8"))
        if values["format"] not in range(1, CONTINUOUS + 1):
            raise InputError(f"{path}: format {values['format']} needs a newer worldmodel.")
    return values


def write_weights(path: Path, module: nn.Module) -> None:
    path.write_bytes(
        save({name: t.cpu().clone().contiguous() for name, t in module.state_dict().items()})
    )


def read_weights(path: Path, module: nn.Module, absent: dict[str, Tensor] | None = None) -> None:
    with reading(path):
        module.load_state_dict((absent or {}) | load_file(path))


def read_results(path: Path) -> dict[str, Any] | None:
    return read_json(path / "results.json") if (path / "results.json").exists() else None


def save_guard(folder: Path, guard: Guard, limits: dict[str, Any]) -> None:
    """With what training found about each of the `limits`."""
    described = None
    if guardian := guard.guardian:
        kind = next(name for name, kind in SCORES.items() if kind is type(guardian.score))
        described = {"kind": kind, "threshold": guardian.threshold, "rate": guardian.rate}
        write_weights(folder / "guardian.safetensors", guardian.score)
    values = {"rules": guard.rulebook.texts, "guardian": described, "limits": limits}
    write_json(folder / "guard.json", values)


def load_guard(folder: Path, schema: Schema) -> Guard:
    with reading(folder / "guard.json"):
        values = read_json(folder / "guard.json")
        rulebook, described = Rulebook(schema, values["rules"]), values["guardian"]
    if described is None:
        return Guard(rulebook)
    with reading(path := folder / "guardian.safetensors"):
        score = SCORES[described["kind"]](**moved(load_file(path)))
        return Guard(
            rulebook,
            Guardian(coordinates(schema), score, described["threshold"], described["rate"]),
        )
