"""Judging a policy that the user brings, with and without annotations."""

import csv
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from toys import CLINIC, clinic_table

import worldmodel
from evaluation import stacking
from worldmodel import InputError
from worldmodel.logs.config import DataConfig
from worldmodel.logs.given import decisions, from_columns
from worldmodel.logs.reading import read_logs
from worldmodel.pipeline.cli import main
from worldmodel.pipeline.config import to_yaml
from worldmodel.pipeline.studies.calibration_tables import summarise, tabulate

QUICK = {"model": {"width": 16, "trainer": {"max_steps": 20}}}
COLUMNS = {"evaluate": {"policy_columns": ["p_blue", "p_red", "p_rest"]}}


@pytest.fixture(autouse=True)
def _shorter_fits(monkeypatch):
    monkeypatch.setattr(stacking, "UPDATES", 100)


def matching_drug(rows):
    """The optimum, as probabilities of blue, red and rest."""
    culture = rows.select(pl.col("culture").first().over("stay"))["culture"].to_numpy()
    choice = np.where(rows["step"] == 1, culture, "rest")
    return choice[:, None] == np.array(["blue", "red", "rest"])


def with_policy(table):
    chances = matching_drug(table.rename({"hour": "step"})).astype(float)
    return table.with_columns(p_blue=chances[:, 0], p_red=chances[:, 1], p_rest=chances[:, 2])


@pytest.mark.usefixtures("undrawn")
@pytest.mark.slow
def test_columns_and_a_function_are_judged_alike_on_every_episode(tmp_path):
    config, table = {"discount": 1.0, "data": CLINIC, **QUICK}, with_policy(clinic_table(2000))
    run = worldmodel.run(config | COLUMNS, table, out=tmp_path / "a")
    results = run.results
    assert (run.stage, results["stage"], results["test"]["episodes"]) == ("model", "given", 2000)
    assert results["verdict"] == "better"
    assert results["policy"]["low"] < 0.8 < results["policy"]["high"]
    assert (
        worldmodel.run(config, table, policy=matching_drug, out=tmp_path / "b").results == results
    )


def test_policy_columns_belong_to_the_row_of_their_action():
    config, table = DataConfig(**CLINIC | {"timing": "same_window"}), with_policy(clinic_table(5))
    logs = read_logs(config, frame=table)
    assert from_columns(logs, ["p_blue", "p_red", "p_rest"])[:, 2].tolist() == [0, 1] * 5
    rows = decisions(logs, config)
    assert rows["level"].equals(table.filter(pl.col("hour") < 2)["level"])
    assert rows["previous_drug"].to_list() == table.filter(pl.col("hour") < 2)["drug"].to_list()
    assert "cured" not in rows


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["p_blue", "p_red"], "2 columns, but there are 3 actions .drug: blue, red, rest"),
        (["p_blue", "p_red", "age"], "column 'age', row 1.*not a probability"),
        (["p_blue", "p_red", "p_red"], "row 1.*sum to 0, not 1"),
    ],
)
def test_bad_probabilities_are_refused(names, message):
    logs = read_logs(DataConfig(**CLINIC), frame=with_policy(clinic_table(5)))
    with pytest.raises(InputError, match=message):
        from_columns(logs, names)


@pytest.mark.usefixtures("undrawn", "hasty")
def test_requests_can_be_filled_in_and_used_and_each_evaluation_is_counted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = with_policy(clinic_table(200))
    table.with_columns(stay=pl.format("=SUM({})", "stay")).write_csv("stays.csv")
    Path("c.yaml").write_text(to_yaml({"data": CLINIC | {"path": "stays.csv"}, **QUICK, **COLUMNS}))
    assert main(["run", "c.yaml", "--out", "run"]) == 0
    assert main(["annotate", "run", "--count", "30", "--out", "ask.csv"]) == 0

    asked = list(csv.DictReader(Path("ask.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert len(asked) == 30
    assert list(asked[0]) == [
        "stay",
        "hour",
        "drug",
        "value",
        "seen_culture",
        "seen_level",
        "seen_age",
    ]
    assert all(row["stay"].startswith("'=") and row["value"] == "" for row in asked)
    pl.DataFrame(asked).with_columns(value=0.8).write_csv("notes.csv")
    assert (
        main(["evaluate", "c.yaml", "--out=run", "--overwrite", "--data.annotations=notes.csv"])
        == 0
    )
    test = worldmodel.load("run").results["test"]
    assert (test["annotations"], test["reads"]) == (30, 2)
    assert main(["annotate", "run", "--count", "30", "--out", "more.csv"]) == 0
    more = pl.read_csv("more.csv").join(
        pl.read_csv("ask.csv"), on=["stay", "hour", "drug"], how="anti"
    )
    assert len(more) == 30
    assert "2 times" in Path("run/report.html").read_text()


def test_simulated_targets_and_annotations_pass_the_reader(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    simulate = "simulate sepsis --episodes 40 --out s.csv --annotations n.csv"
    assert main([*simulate.split(), "--process.target_random=0.1"]) == 0
    columns = f"--evaluate.policy_columns=[{','.join(f'p{i}' for i in range(8))}]"
    assert main(["check", "sepsis", "--data.path=s.csv", "--data.annotations=n.csv", columns]) == 0
    assert re.search(rf"Annotations: +{7 * len(pl.read_csv('s.csv'))}\n", capsys.readouterr().out)


@pytest.mark.usefixtures("undrawn", "hasty")
def test_open_bandit_gives_the_known_figures(shared, tmp_path):
    data = {
        "path": shared / "data/open_bandit/bts_men.csv.gz",
        "episode": "",
        "timing": "observe_then_act",
        "observations": ["position", "user_feature_0"],
        "actions": {"item_id": "categorical"},
        "reward": "click",
        "propensity": "propensity_score",
    }

    def uniform(rows):
        return np.full((len(rows), 34), 1 / 34)

    results = worldmodel.run({"data": data, **QUICK}, policy=uniform, out=tmp_path).results
    assert results["estimates"]["is"]["value"] == pytest.approx(0.0030086, abs=5e-8)
    assert results["estimates"]["wis"]["value"] == pytest.approx(0.0031894, abs=5e-8)
    assert results["policy"]["ess"] == pytest.approx(655.7, abs=0.05)
    assert results["policy"]["low"] < 0.0046 < results["policy"]["high"]


@pytest.mark.usefixtures("undrawn", "hasty")
@pytest.mark.slow
def test_heartsteps_send_probability_is_found(shared, tmp_path):
    """Prompts were sent to 60% of the people who were available, and to no others."""
    data = {
        "path": shared / "data/heartsteps/suggestions.csv",
        "episode": "user.index",
        "time": "decision.index",
        "timing": "observe_then_act",
        "observations": ["avail", "jbsteps30pre"],
        "actions": {"send": "categorical"},
        "reward": "ln(jbsteps30 + 1)",
    }

    def usually_send(rows):
        chance = 0.7 * rows["avail"].fill_null(0).to_numpy()
        return np.stack([1 - chance, chance], axis=1)

    config = {"discount": 0.9, "data": data, "model": {"width": 16, "trainer": {"max_steps": 200}}}
    results = worldmodel.run(config, policy=usually_send, out=tmp_path).results
    bins = results["behaviour"]["calibration"]
    sending = bins["predicted"].index(min(bins["predicted"], key=lambda p: abs(p - 0.6)))
    assert bins["count"][sending] > 0.6 * results["test"]["decisions"]
    assert bins["predicted"][sending] == pytest.approx(0.6, abs=0.03)
    assert bins["observed"][sending] == pytest.approx(0.6, abs=0.03)
    assert results["verdict"] == "inconclusive"


def test_the_documented_estimator_example_runs():
    manual = (Path(__file__).parents[1] / "docs/estimators.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.S)[1], names := {})
    assert names["found"]["wdr"] == pytest.approx((3.2, 3.15, 3.25), abs=0.08)


def test_the_study_tells_a_missing_interval_from_a_miss():
    shared = {"process": "p", "episodes": 1, "target": "t", "annotations": "none", "truth": 1.0}
    shared |= {f"{name}_value": 4.0 for name in ("primary", "wdr", "wis", "is", "c_pdis")}
    shared |= {"logged_truth": 1.25, "c_pdis_low": 2.0, "c_pdis_high": 5.0, "primary_high": 5.0}
    ends = [(0.0, "better"), (None, "inconclusive"), (3.0, "worse"), (1.0, "better")]
    records = pl.DataFrame(
        [shared | {"primary_low": low, "verdict": said, "oracle_value": 3.0} for low, said in ends]
    )
    (row,) = tabulate(records).to_dicts()
    keys = "n", "intervals", "covered", "better", "gain", "rmse_primary"
    assert [row[key] for key in keys] == [4, 3, 2, 2, -0.25, 3]
    pooled = dict(summarise(records).iter_rows())
    assert pooled["Intervals that cover the truth"] == "2 of 3"
    assert pooled["Policies that are no better, called better"] == "2 of 4"
    assert pooled["RMSE of the primary estimator, and of WDR given the truth"] == "3.000, 2.000"
