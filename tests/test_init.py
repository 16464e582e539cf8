"""`init` proposes a config that reads its table, and leaves what it cannot know."""

import math
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from toys import icu_table, read

from worldmodel import InputError
from worldmodel.pipeline import sources
from worldmodel.pipeline.cli import main
from worldmodel.pipeline.config import load_config


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def proposed(table, **edits):
    if isinstance(table, pl.DataFrame):
        table.write_csv("table.csv")
        table = "table.csv"
    assert main(["init", str(table), "--out", "configs/c.yaml", "--overwrite"]) == 0
    config = load_config("configs/c.yaml", {f"data.{key}": v for key, v in edits.items()})
    return config.data, sources.read(config)


def test_the_ai_clinician_layout():
    data, _ = proposed(icu_table(60))
    assert (data.timing, data.outcome) == ("same_window", "15 - 30 * died_in_hosp")
    assert data.context == ["gender", "age", "elixhauser", "re_admission"]
    assert (list(data.actions), len(data.observations)) == (["max_dose_vaso", "input_4hourly"], 43)
    assert not {"mortality_90d", "median_dose_vaso", "charttime"} & set(data.roles)
    assert main(["init", "table.csv", "--out", "configs/c.yaml"]) == 2


def test_raghus_reward():
    columns = {"id": 1, "t": [0, 1, 2], "x": 0, "a": [0, 1, 0]}
    logs = read(
        columns | {"SOFA": [4, 4, 6], "Arterial_lactate": [3.0, 2, 2]},
        reward="raghu",
        timing="same_window",
    )
    assert logs.episodes.reward.sum(1).tolist() == pytest.approx([2 * math.tanh(1) - 0.025, -0.25])


def test_the_mimic_sepsis_layout():
    table = icu_table(60).select(
        pl.col("HR", "SOFA", "max_dose_vaso", "input_4hourly").name.prefix("o:"),
        (pl.col("max_dose_vaso") > 0).cast(int).alias("a:action"),
        ((1 - 2 * pl.col("died_in_hosp")) * pl.col("icustayid").is_last_distinct()).alias(
            "r:reward"
        ),
        traj="icustayid",
        step="bloc",
    )
    data, logs = proposed(table)
    assert data.observations == ["o:HR", "o:SOFA"]
    assert logs.episodes.reward[logs.episodes.last_rows].abs().eq(1).all()
    with pytest.raises(InputError, match="'o:max_dose_vaso' gives away the action"):
        proposed(table, timing="observe_then_act", observations=["o:HR", "o:max_dose_vaso"])


def test_odd_names_stay_names_and_timing_is_never_guessed():
    names = ["a: b #c", "true", "1", 'say "x"', "Valve [%]"]
    table = pl.DataFrame(np.random.default_rng(0).normal(size=(60, 5)), names)
    with pytest.raises(InputError, match="timing is missing"):
        proposed(table)
    assert Path("configs/c.yaml").read_text().count("FILL IN") == 2
    data, _ = proposed(table, timing="observe_then_act", reward="next_true")
    assert [*data.observations, *data.actions] == names


@pytest.mark.parametrize("separator", [";", "\t", " "])
def test_the_header_is_found_above_decimal_commas(separator):
    rows = [["t", "level", "valve"], *([str(i), f"{i % 7},5", f"{i % 5},25"] for i in range(60))]
    Path("a.txt").write_text("# Unit 3, made today\n" + "\n".join(map(separator.join, rows)))
    data, _ = proposed("a.txt", timing="observe_then_act", reward="next_level")
    assert (data.observations, data.actions["valve"].high) == (["level"], 4.25)


SERIES = {"timing": "observe_then_act"}
REAL = {
    "mimic3_demo/stays_4h.csv": ({}, 1579),
    "mimic3_demo/events.csv.gz": ({"events.step": "4h", "outcome": "1 - died_in_hosp"}, 1885),
    "open_bandit/bts_men.csv.gz": ({}, 10_000),
    "ventilator": (SERIES | {"reward": "-abs(pc_setpoint - 10.197 * next_pressure)"}, 37_440),
    "tclab/mimo_data.txt": (SERIES | {"reward": '-abs("next_Temperature 1" - 45)'}, 201),
}


@pytest.mark.parametrize("name", REAL)
def test_real_logs(shared, name):
    edits, decisions = REAL[name]
    assert proposed(shared / "data" / name, **edits)[1].episodes.n_rows == decisions
