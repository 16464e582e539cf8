"""Stages on a device that is not the CPU, in mixed precision, and in two processes."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from plants import TANK, tank_table
from toys import CLINIC, CLINIC_OPTIMUM, clinic_table, clinic_value

import worldmodel
from worldmodel.pipeline.config import to_yaml
from worldmodel.pipeline.hardware import settled
from worldmodel.pipeline.runner import _follow

HERE = Path(__file__).parent
STAGES = ("model", "controller", "finetune")
SLOW_CASES = "continuous episodic cpo annotated logged given streamed"


def python(folder, *words):
    paths = {"PYTHONPATH": os.pathsep.join(map(str, [HERE.parent, HERE]))}
    line = [sys.executable, *map(str, words)]
    done = subprocess.run(line, cwd=folder, env=os.environ | paths, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("cases", ["discrete", pytest.param(SLOW_CASES, marks=pytest.mark.slow)])
def test_every_stage_stays_on_its_device_and_no_rollout_waits_for_it(tmp_path, cases):
    stalls = json.loads(python(tmp_path, HERE / "on_device.py", tmp_path, *cases.split()))
    assert stalls == {"play": ["memo"]}  # An audit's first step reads which prices are set.
    for case in cases.split():
        assert worldmodel.load(tmp_path / case).results["verdict"]


def test_auto_is_cuda_if_there_is_one_and_never_mps(monkeypatch):
    asked = {"accelerator": "auto", "devices": "auto"}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert settled(asked) == {
        "accelerator": "cpu",
        "devices": 1,
        "num_nodes": 1,
        "strategy": "auto",
    }
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert [*settled(asked).values()] == ["cuda", 4, 1, "ddp_find_unused_parameters_true"]


def test_a_process_with_other_logs_does_not_train():
    stages = SimpleNamespace(config=SimpleNamespace(seed=0))
    with pytest.raises(worldmodel.InputError, match="different logs"):
        _follow(stages, [("model", 0, {"seed": 0}, None, "theirs")], "ours")


def witnessed(folder, stage):
    return [json.loads((folder / f"{stage}-{rank}.json").read_text()) for rank in range(2)]


def in_two_processes(tmp_path, episodes, epochs):
    clinic_table(episodes).write_parquet(tmp_path / "logs.parquet")
    config = {"discount": 1.0, "data": CLINIC | {"path": "logs.parquet"}}
    for stage, n in zip(STAGES, epochs, strict=True):
        own = {"class_path": f"witnesses.{stage.title()}", "trainer": {"max_epochs": n}}
        config[stage] = own
    config["model"]["width"] = 48
    (tmp_path / "c.yaml").write_text(to_yaml(config))
    return python(
        tmp_path, "-m", "witnesses", "run", "c.yaml", "--out", "run", "--trainer.devices=2"
    )


def test_two_processes_share_batches_keep_equal_weights_and_evaluate_once(tmp_path):
    said = in_two_processes(tmp_path, episodes=200, epochs=(1, 1, 1))
    for stage in STAGES:
        first, second = witnessed(tmp_path, stage)
        assert first["weights"] == second["weights"]
        assert first["losses"] != second["losses"]
    first, second = witnessed(tmp_path, "model")
    assert set(first["sizes"]) == set(second["sizes"]) == {128}
    assert not set(first["groups"]) & set(second["groups"])
    assert len(first["groups"]) + len(second["groups"]) == 140
    assert witnessed(tmp_path, "controller")[1]["sizes"] == [256]

    run = worldmodel.load(tmp_path / "run")
    assert (said.count("Verdict"), run.results["test"]["reads"]) == (1, 1)
    assert len(list((run.path / "tensorboard").glob("*/version_*"))) == len(STAGES)


@pytest.mark.slow
def test_two_processes_reach_the_bar_that_one_is_held_to(tmp_path):
    in_two_processes(tmp_path, episodes=2000, epochs=(12, 3, 1))
    assert clinic_value(worldmodel.load(tmp_path / "run").policy) > CLINIC_OPTIMUM - 0.02


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Cpo", "Backprop"])
def test_under_torchrun_weights_stay_equal_while_a_limit_binds(tmp_path, kind):
    table, data, cost = (
        (clinic_table(200), CLINIC, "drug <> 'rest'")
        if kind == "Cpo"
        else (tank_table(300), TANK | {"horizon": 4}, "next_level > 0")
    )
    table.write_parquet(tmp_path / "logs.parquet")
    config = {stage: {"trainer": {"max_epochs": 1}} for stage in STAGES}
    config["controller"]["class_path"] = f"witnesses.{kind}"
    config |= {"data": data | {"path": "logs.parquet"}, "trainer": {"devices": 2}}
    config["constraints"] = {"spent": {"cost": cost, "limit": 0.5}}
    (tmp_path / "c.yaml").write_text(to_yaml(config))
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    said = python(tmp_path, *torchrun.split(), "-m", "witnesses", "run", "c.yaml", "--out", "run")
    first, second = witnessed(tmp_path, kind.lower())
    assert first["weights"] == second["weights"]
    assert first["losses"] != second["losses"]
    assert said.count("Verdict") == 1
