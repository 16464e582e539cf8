"""Logs that stream from Parquet read as they do in memory, and a sample of them is counted."""

import numpy as np
import polars as pl
import pytest
import torch
from toys import BASIC, CLINIC, clinic_table, messy_table

import worldmodel
from worldmodel.dynamics.model import WorldModel
from worldmodel.logs import limits, store
from worldmodel.logs.config import DataConfig
from worldmodel.logs.reading import read_logs
from worldmodel.logs.summary import summarise


@pytest.fixture
def stream(monkeypatch):
    def start():
        monkeypatch.setattr(limits, "STREAMED_CELLS", 0)
        monkeypatch.setattr(store, "BLOCK_CELLS", 100)
        monkeypatch.setattr(store, "PAGE", 64)
        monkeypatch.setattr(store, "MOST_PAGES", 3)

    return start


@pytest.mark.parametrize("timing", ["observe_then_act", "same_window"])
@pytest.mark.parametrize("is_tidy", [True, False])
def test_streamed_logs_are_those_read_whole(tmp_path, stream, timing, is_tidy):
    table, roles = messy_table()
    if not is_tidy:
        table = pl.concat([table, table.clear(5)]).sample(fraction=1, shuffle=True, seed=0)
        table = table.with_columns(pl.col("x").cast(pl.String).str.replace(".", ",", literal=True))
    for i, part in enumerate(table.iter_slices(130)):
        part.write_parquet(tmp_path / f"{i}.parquet")
    config = DataConfig(**BASIC | roles | {"timing": timing, "path": str(tmp_path)})
    safety = {"costs": {"on": "a = 'on'"}, "rules": {"high": "lab > 2 and a = 'on'"}}
    whole = read_logs(config, **safety)
    stream()
    streamed = read_logs(config, **safety)
    assert (whole.episodes.store, bool(streamed.episodes.store)) == (None, True)
    assert (streamed.digest(), summarise(streamed)) == (whole.digest(), summarise(whole))
    own, usual = (logs.episodes.select(torch.arange(60).flip(0)) for logs in (streamed, whole))
    for name in ("obs", "next_obs", "lawful", "familiar"):
        torch.testing.assert_close(getattr(own, name), getattr(usual, name), equal_nan=True)


def test_a_streamed_table_names_the_place_of_a_bad_cell(tmp_path, stream):
    stream()
    table = pl.DataFrame({"id": [1, None, 1], "t": [0, None, 1], "x": ["1", None, "inf"]})
    table.with_columns(a="t", r="t").write_parquet(path := tmp_path / "logs.parquet")
    with pytest.raises(worldmodel.InputError, match=r"logs\.parquet, column 'x', row 3"):
        read_logs(DataConfig(**BASIC, path=str(path)))
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(worldmodel.InputError, match="cannot be read as a table"):
        read_logs(DataConfig(**BASIC, path=str(path)))


@pytest.mark.usefixtures("undrawn", "hasty")
def test_the_model_learns_from_every_training_episode_and_the_rest_from_a_sample(
    tmp_path, stream, monkeypatch
):
    stream()
    monkeypatch.setattr(limits, "SAMPLED_NUMBERS", 600 * (250 + 3 * 5 + 10 * 3))
    clinic_table(1000).write_parquet(path := tmp_path / "logs.parquet")
    trained, losses = set(), WorldModel.losses

    def noted(model, episodes):
        trained.update(episodes.group.tolist() if model.training else ())
        return losses(model, episodes)

    monkeypatch.setattr(WorldModel, "losses", noted)
    config = {
        stage: {"trainer": {"max_steps": 12}} for stage in ("model", "controller", "finetune")
    }
    data = CLINIC | {"path": str(path)}
    results = worldmodel.run(config | {"data": data}, out=tmp_path / "run").results

    logs = read_logs(DataConfig(**data))
    assert trained == set(logs.whole_splits.train)
    assert all(np.isin(*pair).all() for pair in zip(logs.splits, logs.whole_splits, strict=True))
    counts = results["cohort"]
    assert (counts["  test"], counts["Episodes in the working sample"]) == (200, 200)
    assert results["test"]["episodes"] == counts["  from test"] == 80
