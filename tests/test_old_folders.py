"""`format_1` was written by release 0.1.0, from `table()` below. Its report is left out."""

import shutil
from pathlib import Path

import polars as pl
import pytest
import torch
from toys import clinic_table

import worldmodel
from worldmodel.pipeline.config import load_config
from worldmodel.pipeline.runner import run_stages

FOLDER = Path(__file__).with_name("format_1")


def table():
    return clinic_table(300).with_columns(
        level=pl.when(pl.int_range(pl.len()) % 4 > 0).then("level")
    )


def test_a_policy_of_format_1_acts_as_it_did():
    run, ages = worldmodel.load(FOLDER), {"age": [40, 70]}
    _, first = run.policy.act(
        {"culture": ["red", "blue"], "level": [9.5, None]} | ages, run.policy.start(2)
    )
    seen = {"culture": ["pending"] * 2, "level": [None, 11.0]} | ages
    _, second = run.policy.act(seen, first, taken={"drug": ["rest"] * 2})
    then = [
        [0.040525, 0.000384, 0.959091],
        [0.041987, 0.000206, 0.957807],
        [1, 0, 0],
        [0.971738, 0.016878, 0.011384],
    ]
    now = torch.cat([first.probabilities, second.probabilities])
    torch.testing.assert_close(now, torch.tensor(then), atol=1e-4, rtol=0)
    assert run.results["policy"]["estimator"] == "wdr"
    with pytest.raises(worldmodel.InputError, match="fit-model again"):
        run.env()


def test_an_interrupted_run_of_format_1_carries_on(tmp_path):
    folder = shutil.copytree(
        FOLDER, tmp_path / "run", ignore=shutil.ignore_patterns("finetune", "re*")
    )
    run_stages(
        load_config(folder / "config.yaml", {"finetune.trainer.max_epochs": 1}),
        folder,
        frame=table(),
    )
    run = worldmodel.load(folder)
    assert (run.stage, run.results["test"]["reads"]) == ("finetune", 2)
    assert run.results["logged"] == pytest.approx(worldmodel.load(FOLDER).results["logged"])
