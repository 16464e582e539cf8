"""Work survives a kill, a full disk and a damaged file."""

import errno
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from plants import TANK, tank_table
from toys import CLINIC, clinic_table

from worldmodel import storage
from worldmodel.pipeline import checkpoints
from worldmodel.pipeline.cli import main
from worldmodel.pipeline.config import to_yaml
from worldmodel.training import Stage

COMMANDS = {"model": "fit-model", "controller": "fit-controller", "finetune": "finetune"}
SHORT = {stage: {"trainer": {"max_epochs": 3, "limit_train_batches": 3}} for stage in COMMANDS}
PROJECTS = {
    "discrete": (CLINIC, clinic_table(60), {"cost": "drug <> 'rest'", "limit": 1}),
    "continuous": (TANK | {"horizon": 4}, tank_table(300), {"cost": "next_level > 0", "limit": 1}),
}


@pytest.fixture
def project(request, tmp_path, monkeypatch, undrawn, hasty):
    data, table, limit = PROJECTS[getattr(request, "param", "discrete")]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checkpoints, "SECONDS", 0)
    table.write_csv("logs.csv")
    config = {"data": data | {"path": "logs.csv"}, "constraints": {"spent": limit}, **SHORT}
    Path("c.yaml").write_text(to_yaml(config))


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def stopping(monkeypatch, at):
    """Interrupts the update with this number, and lists those that were made."""
    made, step = [], Stage.training_step

    def counted(self, batch):
        if self.global_step == at and at not in made:
            made.append(at)
            raise KeyboardInterrupt
        made.append(self.global_step)
        return step(self, batch)

    monkeypatch.setattr(Stage, "training_step", counted)
    return made


@pytest.mark.parametrize("project", PROJECTS, indirect=True)
def test_each_stage_resumes_to_the_same_bytes(project, monkeypatch):
    for stage, command in COMMANDS.items():
        assert main([command, "c.yaml", "--out", "whole"]) == 0
        with monkeypatch.context() as patch:
            made = stopping(patch, at=7)
            assert main([command, "c.yaml", "--out", "stopped"]) == 130
            assert not Path("stopped", stage).exists()
            assert main([command, "c.yaml", "--out", "stopped"]) == 0
        assert made == [*range(8), 6, 7, 8]
        assert files(f"stopped/{stage}") == files(f"whole/{stage}")
        assert not Path("stopped/.checkpoints").exists()


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("spoiled", ["damaged", "stale"])
def test_a_spoiled_checkpoint_is_not_used(monkeypatch, spoiled):
    made, line = stopping(monkeypatch, at=4), ["fit-model", "c.yaml", "--out", "run"]
    assert main(line) == 130
    (path,) = Path("run/.checkpoints").iterdir()
    if spoiled == "damaged":
        path.write_bytes(path.read_bytes()[:-2000])
    assert main(line + ["--model.learning_rate=0.001"] * (spoiled == "stale")) == 0
    assert made == [*range(5), *range(9)]


@pytest.mark.usefixtures("project")
def test_a_killed_process_leaves_a_folder_that_finishes():
    script = "from worldmodel.pipeline import checkpoints, cli; checkpoints.SECONDS = 0; cli.main()"
    line = ["run", "c.yaml", "--out", "run"]
    process = subprocess.Popen([sys.executable, "-c", script, *line], stderr=subprocess.DEVNULL)
    while not Path("run/test_reads.json").exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGSTOP)
    assert main(line) == 2  # The folder is still in use.
    process.kill()
    process.wait()
    before = files("run/finetune")
    assert not Path("run/results.json").exists()
    assert main(line) == 0
    assert files("run/finetune") == before
    assert not list(Path("run").glob(".partial-*"))


@pytest.mark.usefixtures("project")
def test_a_full_disk_or_a_damaged_file_spoils_no_other_stage(monkeypatch, capsys):
    assert main(["fit-model", "c.yaml", "--out", "run"]) == 0
    before = files("run/model")

    def full(path, _):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("worldmodel.saved.write_weights", full)
        assert main(["fit-model", "c.yaml", "--out", "run", "--overwrite"]) == 2
    assert "the disk is full" in capsys.readouterr().err
    assert files("run/model") == before
    for name, content in before.items():
        shutil.copytree("run", "copy", dirs_exist_ok=True)
        Path("copy/model", name).write_bytes(content[: len(content) // 2])
        assert main(["fit-controller", "c.yaml", "--out", "copy"]) == 2
        assert f"{name}: missing or damaged" in capsys.readouterr().err
    assert storage.read_json(Path("run/model/model.json"))["format"] == storage.DISCRETE
