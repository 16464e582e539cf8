import polars as pl
import pytest

from worldmodel.pipeline.studies import online, paper, policies
from worldmodel.pipeline.studies.common import QUIET, Options


def test_the_paper_study_shares_its_first_stages_and_draws_its_figures(tmp_path, monkeypatch):
    stages, run_stages = [], paper.run_stages

    def counted(config, folder, stage, frame):
        stages.append(stage)
        run_stages(config, folder, stage, frame=frame)

    def gather(replicate, jobs, options):
        wanted = [job for job in jobs if job.setup in ("two-stage", "online", "bias+2", "cf-5000")]
        records = [record for job in wanted for record in replicate(job, options)]
        return pl.DataFrame(records, infer_schema_length=None)

    quick = {f"{stage}.trainer.max_steps": 2 for stage in ("model", "controller", "finetune")}
    changes = {"EPISODES": 200, "SCORED": 0.02, "QUIET": QUIET | quick, "gather": gather}
    for name, value in (changes | {"run_stages": counted}).items():
        monkeypatch.setattr(paper, name, value)
    monkeypatch.setattr(online, "UPDATES", 2)
    text = paper.run(Options(tmp_path, seeds=1, workers=None, gymic=None))
    assert stages == ["model", "controller", "finetune", "finetune"]
    assert all(row in text for row in ("Online DDQN", "N(2, 1)", "-0.716", "counterfactual"))
    assert len(list(tmp_path.glob("spread-*.png"))) == 2


def test_gains_from_fine_tuning_are_paired_by_seed():
    rows = [(0, policies.BEFORE, 1.0), (1, policies.BEFORE, 5.0)]
    rows += [(1, policies.OURS, 5.3), (0, policies.OURS, 1.1), (0, "random", 0.0)]
    records = pl.DataFrame(rows, ["seed", "policy", "value"], orient="row")
    assert policies.gains(records.with_columns(setup=pl.lit("s"))).row(0)[1:] == pytest.approx(
        (0.2, 0.1)
    )
