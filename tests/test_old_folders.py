"""Releases 0.1.0 to 0.4.0 wrote the folders from `table()`, and 0.5.0 writes the same as 0.4.0.

Release 0.5.0 wrote `format_3`, from `tank_table(300)`. The reports are left out.
"""

import shutil
from pathlib import Path

import polars as pl
import pytest
import torch
from plants import tank_table
from toys import clinic_table

import worldmodel
from worldmodel.pipeline.config import load_config
from worldmodel.pipeline.runner import run_stages

THEN = {
    "format_1": [
        [0.040525, 0.000384, 0.959091],
        [0.041987, 0.000206, 0.957807],
        [1, 0, 0],
        [0.971738, 0.016878, 0.011384],
    ],
    "format_2": [
        [0.000366, 0.000194, 0.999440],
        [0.000106, 0.000078, 0.999816],
        [0.999918, 0.000082, 0],
        [0.998297, 0.001694, 0.000009],
    ],
    "release_0_3": [
        [0.000381, 0.000417, 0.999202],
        [0.000097, 0.000143, 0.999761],
        [0.992355, 0.007645, 0],
        [0.979711, 0.020269, 0.000021],
    ],
    "release_0_4": [
        [0.256337, 0.193095, 0.550568],
        [0.265775, 0.191003, 0.543222],
        [0.404873, 0.237819, 0.357308],
        [0.358420, 0.220687, 0.420892],
    ],
}


@pytest.fixture(params=list(THEN))
def old(request):
    return Path(__file__).with_name(request.param)


def table():
    return clinic_table(300).with_columns(
        level=pl.when(pl.int_range(pl.len()) % 4 > 0).then("level")
    )


def test_an_old_policy_acts_as_it_did(old):
    run, ages = worldmodel.load(old), {"age": [40, 70]}
    _, first = run.policy.act(
        {"culture": ["red", "blue"], "level": [9.5, None]} | ages, run.policy.start(2)
    )
    seen = {"culture": ["pending"] * 2, "level": [None, 11.0]} | ages
    _, second = run.policy.act(seen, first, taken={"drug": ["rest"] * 2})
    now = torch.cat([first.probabilities, second.probabilities])
    torch.testing.assert_close(now, torch.tensor(THEN[old.name]), atol=1e-5, rtol=0)
    if old.name == "release_0_4":
        assert second.supported.all()
        assert run.limits["drugs"]["reached"] == pytest.approx(1.40874, abs=1e-5)
    else:
        assert (second.supported, run.limits) == (None, {})
    assert len(run.recommend(table())) == len(table())
    assert run.tuning["kept"] == run.results["finetune"]["kept"]


def test_only_format_1_lacks_an_environment():
    assert worldmodel.load(Path(__file__).with_name("format_2")).env().action_space.n == 3
    run = worldmodel.load(Path(__file__).with_name("format_1"))
    with pytest.raises(worldmodel.InputError, match="fit-model again"):
        run.env()


@pytest.mark.usefixtures("undrawn", "hasty")
def test_an_old_interrupted_run_carries_on(old, tmp_path):
    folder = shutil.copytree(
        old, tmp_path / "run", ignore=shutil.ignore_patterns("finetune", "re*")
    )
    run_stages(
        load_config(folder / "config.yaml", {"finetune.trainer.max_epochs": 1}),
        folder,
        frame=table(),
    )
    run = worldmodel.load(folder)
    assert (run.stage, run.results["test"]["reads"]) == ("finetune", 2)
    assert run.results["logged"] == pytest.approx(worldmodel.load(old).results["logged"])


@pytest.mark.usefixtures("undrawn", "hasty")
def test_an_old_continuous_run_acts_as_it_did_and_carries_on(tmp_path):
    old, table = Path(__file__).with_name("format_3"), tank_table(300)
    advice = worldmodel.load(old).recommend(table)["valve"][-4:].to_list()
    assert advice == pytest.approx([0.157384, -0.057341, 0.233400, -0.112391], abs=1e-5)
    unfinished = shutil.ignore_patterns("finetune", "re*")
    folder = shutil.copytree(old, tmp_path / "run", ignore=unfinished)
    run = worldmodel.run(folder / "config.yaml", table, out=folder)
    assert (run.stage, run.results["test"]["reads"]) == ("finetune", 2)
