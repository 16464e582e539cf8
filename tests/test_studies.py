from functools import partial

import numpy as np
import polars as pl
import pytest

from worldmodel.pipeline.studies import common, online, paper, policies, safety
from worldmodel.pipeline.studies.common import QUIET, Options
from worldmodel.pipeline.studies.safety_tables import exact_frontier


@pytest.mark.slow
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
    monkeypatch.setattr(common, "run_stages", counted)
    monkeypatch.setattr(online, "UPDATES", 2)
    text = paper.run(Options(tmp_path, seeds=1, workers=None, gymic=None))
    assert stages == ["model", "controller", "finetune", "finetune"]
    assert all(row in text for row in ("Online DDQN", "N(2, 1)", "-0.716", "counterfactual"))
    assert len(list(tmp_path.glob("spread-*.png"))) == 2


def test_gains_from_fine_tuning_are_paired_by_seed():
    rows = [(0, policies.BEFORE, 1.0), (1, policies.BEFORE, 5.0)]
    rows += [(1, policies.OURS, 5.3), (0, policies.OURS, 1.1), (0, "random", 0.0)]
    records = pl.DataFrame(rows, ["seed", "policy", "value"], orient="row")
    assert policies.gains(records.with_columns(setup=pl.lit("s"))).row(0)[2:] == pytest.approx(
        (0.2, 0.1)
    )


@pytest.mark.slow
def test_the_safety_study_scores_policies_beside_the_exact_trade_off(tmp_path, monkeypatch):
    def gather(replicate, jobs, options):
        wanted = [job for job in jobs if job.policy in ("limit 1", "guarded", "unguarded")]
        records = [r for job in wanted if job.logs == "sepsis" for r in replicate(job, options)]
        return pl.DataFrame(records, infer_schema_length=None)

    quick = {f"{stage}.trainer.max_steps": 2 for stage in ("model", "controller", "finetune")}
    changes = {
        "QUIET": QUIET | quick | {"process.episodes": 200},
        "PLAYED": {"sepsis": 300},
        "true_value": partial(safety.true_value, share=0.02),
        "gather": gather,
    }
    for name, value in changes.items():
        monkeypatch.setattr(safety, name, value)
    text = safety.run(Options(tmp_path, seeds=1, workers=None, gymic=None))
    assert all(row in text for row in ("limit 1", "best constant", "0.524", "gain from the guard"))
    assert (tmp_path / "trade-off.png").exists()


@pytest.mark.parametrize(
    ("limit", "best"), [(9, 0.581), (1.94, 0.565), (0.98, 0.523), (0.57, 0.495)]
)
def test_the_exact_trade_off_has_its_known_values(limit, best):
    assert np.interp(limit, *exact_frontier()) == pytest.approx(best, abs=1e-3)
