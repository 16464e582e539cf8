"""The commands, as a user runs them."""

import io
import json
import re
import shutil
import sys
from pathlib import Path

import polars as pl
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import CLINIC, CLINIC_LOGGED, CLINIC_OPTIMUM, clinic_table, clinic_value, eager

import worldmodel
from worldmodel.dynamics.training import FitModel
from worldmodel.logs.config import DataConfig
from worldmodel.logs.reading import read_logs
from worldmodel.pipeline import sources
from worldmodel.pipeline.cli import main
from worldmodel.pipeline.config import load_config, read_yaml, to_yaml
from worldmodel.pipeline.truth import true_value

QUICK = {stage: {"trainer": {"max_steps": 6}} for stage in ("model", "controller", "finetune")}


@pytest.fixture
def project(tmp_path, monkeypatch, hasty):
    """A working directory, with a table and its config in a folder below it."""
    monkeypatch.chdir(tmp_path)
    Path("study").mkdir()
    clinic_table(80).write_csv("study/stays.csv")
    Path("study/c.yaml").write_text(to_yaml({"data": CLINIC | {"path": "stays.csv"}, **QUICK}))


def command(line):
    return main(line.split())


def contents(folder, *patterns):
    files = [path for pattern in patterns for path in Path(folder).glob(pattern)]
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_a_whole_run_finds_the_optimum_and_says_so(clinic_run):
    results, value = clinic_run.results, clinic_value(clinic_run.policy)
    assert value > CLINIC_OPTIMUM - 0.02
    assert (results["format"], results["verdict"]) == (1, "better")
    assert results["policy"]["low"] < value < results["policy"]["high"]
    assert results["logged"]["low"] < CLINIC_LOGGED < results["logged"]["high"]
    assert results["test"]["propensities"] == "estimated"
    assert results["prediction"]["model"] < results["prediction"]["linear"]
    assert results["estimates"]["model"]["value"] == pytest.approx(value, abs=0.06)
    assert results["estimates"]["fqe"]["value"] == pytest.approx(value, abs=0.06)
    assert "true_value" not in results
    assert results["confounding"] > 1
    assert results["behaviour"]["probability"]["drug"]["rest"] == pytest.approx(1 / 3, abs=0.02)
    assert results["baselines"]["random"]["value"] == pytest.approx(CLINIC_LOGGED, abs=0.04)
    constant = results["baselines"]["best_constant"]
    assert constant["action"] in ("drug red", "drug blue")
    # About 45 test episodes follow it, which leaves a standard error near 0.05.
    assert constant["value"] == pytest.approx(0.2, abs=0.15)


@pytest.mark.parametrize("stage", ["model", "controller", "finetune"])
def test_each_trained_stage_logs_to_tensorboard(clinic_run, stage):
    events = EventAccumulator(str(clinic_run.path / "tensorboard" / stage / "version_0")).Reload()
    tags = events.Tags()["scalars"]
    assert "train/loss" in tags
    assert any(tag.startswith("validation/") for tag in tags)
    if stage == "model":
        assert [event.step for event in events.Scalars("ahead/coverage")] == [1, 2]
        assert {tag.split("/")[0] for tag in events.Tags()["images"]} == {"outcomes", "responses"}


@pytest.mark.usefixtures("project")
def test_stage_commands_equal_run_and_a_seed_repeats():
    assert command("run study/c.yaml --out a --seed 3") == 0
    assert command("fit-model study/c.yaml --out b --seed 3") == 0
    assert command("fit-controller study/c.yaml --out b") == 0
    assert worldmodel.load("b").stage == "controller"
    assert command("run b/config.yaml --out b") == 0
    outputs = "*/*.safetensors", "results.json", "report.html", "config.yaml"
    assert len(contents("a", *outputs)) == 11
    assert contents("a", *outputs) == contents("b", *outputs)


@pytest.mark.usefixtures("undrawn", "hasty")
def test_the_test_split_changes_no_weight(tmp_path):
    table = clinic_table(80)
    held_out = pl.col("stay").is_in(
        read_logs(DataConfig(**CLINIC), frame=table).splits.test.tolist()
    )
    changed = table.with_columns(
        level=pl.col("level") + 50 * held_out, cured=pl.col("cured") ^ held_out
    )
    runs = [
        worldmodel.run({"data": CLINIC, **QUICK}, frame, out=tmp_path / name)
        for name, frame in [("a", table), ("b", changed)]
    ]
    assert contents(runs[0].path, "*/*.safetensors") == contents(runs[1].path, "*/*.safetensors")
    assert runs[0].results["logged"] != runs[1].results["logged"]


@pytest.mark.usefixtures("project", "undrawn")
def test_finished_work_is_neither_overwritten_nor_mixed(capsys):
    assert command("fit-controller study/c.yaml --out a") == 2
    assert "Run fit-model first" in capsys.readouterr().err
    assert command("run study/c.yaml --out a") == 0
    before = contents("a", "*/*.safetensors", "*.*")
    for line, message in [
        ("run study/c.yaml --out a", "--overwrite"),
        ("fit-model study/c.yaml --out a", "--overwrite"),
        ("evaluate study/c.yaml --out a --overwrite --seed 1", "other `seed`"),
        ("evaluate study/c.yaml --out a --overwrite --data.outcome=2*cured", "other `data`"),
        ("evaluate study/c.yaml --out a --overwrite --guard=false", "other `guard`"),
        ("finetune study/c.yaml --out a --overwrite --rules.a.forbid=drug='red'", "other `rules`"),
    ]:
        assert command(line) == 2
        assert message in capsys.readouterr().err
    assert contents("a", "*/*.safetensors", "*.*") == before

    assert command("fit-controller study/c.yaml --out a --overwrite --controller.width=8") == 0
    assert not (Path("a/finetune").exists())
    assert not (Path("a/results.json").exists())
    assert read_yaml(Path("a/config.yaml").read_text(), "")["controller"]["width"] == 8
    assert command("finetune study/c.yaml --out a") == 0
    assert worldmodel.load("a").rule.values.value.in_features == 8


@pytest.mark.usefixtures("project")
def test_a_folder_of_the_users_own_is_never_replaced(capsys):
    Path("mine/model").mkdir(parents=True)
    assert command("run study/c.yaml --out mine --overwrite") == 2
    assert "not a run folder" in capsys.readouterr().err


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data.observations=[levle]", "stays.csv: no column 'levle'. Did you mean 'level'?"),
        ("--data.path=nothing.csv", "no such file"),
        ("--data.timming=x", "c.yaml: unknown key data.timming. Did you mean timing?"),
        ("--data.timing=null", "data.timing is missing"),
        ("--discuont 0.9", "unknown key discuont"),
        ("--discount=1.5", "discount: input should be less than or equal to 1"),
        ("--finetune.learning_rat=1", "learning_rat"),
        ("--controller.trainer.max_epoch=1", "max_epoch"),
        ("--controller.class_path=Nothing", "Nothing"),
        ("--finetune.trainer.max_epochs=0", "1 or more"),
        ("--model.width=-1", "width"),
        ("--model.trainer.strategy=ddp_spawn", "only strategy"),
        ("--controller.trainer.precision=bf16-mixed", "remove trainer.precision"),
        ("--trainer.devices=two", "trainer.devices"),
        ("--data.actions.drug={low:0}", "data.actions.drug"),
        ("--constraints.a=1", "constraints.a holds keys and values: cost, limit, margin."),
        (
            "--constraints.a.cost=level --constraints.a.limit=low",
            "a.limit: write a number, or logged",
        ),
        ("--constraints.a.cost=level --constraints.a.limt=1", "Did you mean limit?"),
        ("--constraints.a.cost=levle<3 --constraints.a.limit=1", "Did you mean 'level'?"),
        ("--rules.a.max_change=1", "rules.a: write {forbid: CONDITION} or"),
        ("--rules.a.forbid=next_level>3", "checked before acting"),
        ("--rules.a.forbid=level>3", "row 2: every action breaks one of the rules a."),
        ("--rules.a.action=drug --rules.a.max_change=1", "text where a number is needed"),
        ("--guard=off", "guard: write false"),
        ("--guard.kind=polynomial --guard.degree=6", "is too large"),
    ],
)
def test_bad_input_gets_one_line_before_any_training(capsys, arguments, message):
    assert command(f"run study/c.yaml --out a {arguments}") == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert len(err) < 400
    assert not Path("a").exists()


class Diverging(FitModel):
    def loss(self):
        loss, metrics = super().loss()
        return loss * (torch.nan if self.global_step == 3 else 1), metrics


@pytest.mark.usefixtures("project", "undrawn")
def test_a_loss_that_is_not_finite_saves_nothing_and_spoils_nothing(capsys):
    diverge = (
        "fit-model study/c.yaml --out a --overwrite --model.class_path=test_pipeline.Diverging"
    )
    assert command(diverge) == 1
    assert "loss at update 4 is not finite" in capsys.readouterr().err
    assert not Path("a/model").exists()
    assert command("fit-model study/c.yaml --out a") == 0
    before = contents("a", "model/*", "config.yaml")
    assert command(diverge) == 1
    assert contents("a", "model/*", "config.yaml") == before


@pytest.mark.usefixtures("project")
def test_check_keeps_notes_on_spelling_off_standard_output(capsys):
    assert command("check study/c.yaml") == 0
    clean = capsys.readouterr()
    Path("other.csv").write_text("Export\n" + Path("study/stays.csv").read_text().replace(",", ";"))
    assert command("check study/c.yaml --data.path=other.csv") == 0
    other = capsys.readouterr()
    assert (other.out, clean.err) == (clean.out, "")
    assert "separated by ';'" in other.err


@pytest.mark.usefixtures("project")
def test_a_name_that_the_terminal_cannot_show_is_escaped(monkeypatch):
    Path("other.csv").write_bytes(
        Path("study/stays.csv").read_text().replace("blue", "青").encode()
    )
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(shown := io.BytesIO(), "cp1252"))
    assert command("check study/c.yaml --data.path=other.csv") == 0
    sys.stdout.flush()
    assert rb"\u9752" in shown.getvalue()


@pytest.mark.usefixtures("project", "undrawn")
@pytest.mark.parametrize(("preset", "name"), [("sepsis", "s.csv"), ("icu-sepsis", "s.parquet")])
def test_a_preset_runs_on_its_simulated_file(capsys, preset, name):
    assert command(f"simulate {preset} --episodes 150 --out {name}") == 0
    assert command(f"simulate {preset} --episodes 150 --out {name}") == 2
    assert command(f"check {preset} --process.episodes=150") == 0
    direct = capsys.readouterr().out
    assert command(f"check {preset} --data.path={name}") == 0
    assert capsys.readouterr().out == direct
    quick = " ".join(f"--{stage}.trainer.max_steps=5" for stage in QUICK)
    assert command(f"run {preset} --data.path={name} --out a {quick}") == 0
    assert -1 < json.loads(Path("a/results.json").read_text())["true_value"] < 0.876


@pytest.mark.parametrize(
    ("change", "scored"),
    [({}, True), ({"data.reward": "reward - vasopressor"}, False), ({"data.horizon": None}, False)],
)
def test_no_true_value_is_given_for_another_question(change, scored):
    config = load_config("sepsis", {"process.episodes": 100} | change)
    assert ("true_value" in true_value(config, eager(sources.read(config)))) == scored


def test_no_true_value_is_given_where_the_rules_leave_a_true_episode_no_action(caplog):
    config = load_config("overdose", {"process.episodes": 50, "rules.low.forbid": "level > 12"})
    assert true_value(config, eager(sources.read(config))) == {}
    assert "every action breaks one of the rules low" in caplog.text


@pytest.mark.usefixtures("hasty")
def test_the_report_is_self_contained_and_names_stay_text(tmp_path):
    name = "<script>alert(1)</script> $\\frac$"
    table = clinic_table(80).rename({"drug": name, "level": f"{name}2"})
    data = CLINIC | {"actions": {name: "categorical"}, "observations": [f"{name}2"], "reward": None}
    worldmodel.run({"data": data, **QUICK}, table, out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert {link[:10] for link in re.findall(r'(?:src|href)="([^"]*)"', page)} == {"data:image"}


@pytest.mark.usefixtures("undrawn", "hasty")
def test_one_step_episodes_have_no_prediction_to_score(tmp_path):
    table = clinic_table(80).filter(pl.col("hour") == 1)
    results = worldmodel.run({"data": CLINIC, **QUICK}, table, out=tmp_path).results
    assert results["prediction"]["model"] is None
    assert results["policy"]["value"] is not None


@pytest.mark.usefixtures("undrawn", "hasty")
def test_the_readme_and_the_safety_example_run_on_real_stays(shared, tmp_path, monkeypatch):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    blocks = dict(re.findall(r"```(yaml|python)\n(.*?)```", readme, re.S))
    monkeypatch.chdir(tmp_path)
    manual = (Path(__file__).parents[1] / "docs/safety.md").read_text()
    Path("stays.yaml").write_text(blocks["yaml"] + re.search(r"```yaml\n(.*?)```", manual, re.S)[1])
    shutil.copy(shared / "data/mimic3_demo/stays_4h.csv", "stays.csv")
    shorter = " ".join(f"--{stage}.trainer.max_steps=40" for stage in QUICK)
    assert command(f"run stays.yaml --out runs/stays {shorter}") == 0
    results = worldmodel.load("runs/stays").results
    assert results["verdict"] == "inconclusive"
    assert "too small" in results["reasons"][0]
    assert results["reasons"][0] in Path("runs/stays/report.html").read_text()
    assert results["rules"]["slow_fluids"] == "input_4hourly changes by more than 1500"
    assert "met" not in [row["status"] for row in results["constraints"].values()]
    exec(blocks["python"], names := {})
    assert set(names["action"]) == {"max_dose_vaso", "input_4hourly"}
