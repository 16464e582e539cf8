"""The run folder. A stage is finished exactly when its output is there under its final name."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from worldmodel import __version__
from worldmodel.errors import InputError
from worldmodel.pipeline.config import read_yaml, to_yaml
from worldmodel.storage import read_json, write_json

OUTPUTS = {
    "model": ["model"],
    "controller": ["controller"],
    "finetune": ["finetune"],
    "evaluate": ["report.html", "results.json"],
}
"""What each stage writes, in order. The last of each list marks it finished."""
STAGES, CHECKPOINTS = list(OUTPUTS), ".checkpoints"


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A path to write a file to. It takes the final name only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
        yield Path(scratch) / path.name
        (Path(scratch) / path.name).replace(path)


def refuse_existing(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or add --overwrite.")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        outputs = ["config.yaml", *(name for names in OUTPUTS.values() for name in names)]
        # Replacing a stage deletes by name, which must never reach files of the user's own.
        if (taken := [n for n in outputs if (path / n).exists()]) and not self.record():
            raise InputError(
                f"{path} is not a run folder, yet holds {taken[0]}. Choose another --out."
            )

    def record(self) -> dict[str, Any]:
        """The resolved config of the finished stages. Empty if there is none."""
        path = self.path / "config.yaml"
        values = read_yaml(path.read_bytes(), path) if path.is_file() else None
        return values if isinstance(values, dict) and "provenance" in values else {}

    def finished(self) -> list[str]:
        return [stage for stage in STAGES if (self.path / OUTPUTS[stage][-1]).exists()]

    def checkpoint(self, stage: str, resolved: dict[str, Any], data_hash: str) -> Path:
        """Its name stands for all that the stage depends on, so that none is mixed with another."""
        later = STAGES[STAGES.index(stage) + 1 :]
        settings = {key: value for key, value in resolved.items() if key not in later}
        digest = hashlib.sha256(
            json.dumps([settings, data_hash, __version__], sort_keys=True).encode()
        )
        return self.path / CHECKPOINTS / f"{stage}-{digest.hexdigest()[:16]}.ckpt"

    def count_test_read(self) -> int:
        """Record one more evaluation, before it starts. Overwriting does not reset the count."""
        path = self.path / "test_reads.json"
        reads = 1 + (read_json(path)["reads"] if path.exists() else 0)
        with atomically(path) as partial:
            write_json(partial, {"reads": reads})
        return reads

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.path / ".lock", timeout=0):
                for leftover in self.path.glob(".partial-*"):
                    shutil.rmtree(leftover)
                yield
        except Timeout:
            raise InputError(f"{self.path} is in use by another command. Wait for it.") from None

    @contextmanager
    def writing(self, stage: str, resolved: dict[str, Any], data_hash: str) -> Iterator[Path]:
        """A scratch folder for a stage's outputs, which replace the old only if the block finishes.

        Later stages were built on the old outputs, so they are removed with them.
        """
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.path) as name:
            scratch = Path(name)
            yield scratch
            shutil.rmtree(self.path / CHECKPOINTS, ignore_errors=True)
            outdated = [output for s in STAGES[STAGES.index(stage) :] for output in OUTPUTS[s]]
            for output in reversed(outdated):
                if (self.path / output).exists():
                    (self.path / output).rename(scratch / f"old-{output}")
            for later in STAGES[STAGES.index(stage) + 1 :]:
                shutil.rmtree(self.path / "tensorboard" / later, ignore_errors=True)
            versions = {name: version(name) for name in ("torch", "lightning", "polars")}
            provenance = {"data_hash": data_hash, "worldmodel": __version__, **versions}
            with atomically(self.path / "config.yaml") as path:
                path.write_text(to_yaml(resolved | {"provenance": provenance}), encoding="utf-8")
            for output in OUTPUTS[stage]:
                (scratch / output).rename(self.path / output)
