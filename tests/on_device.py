"""`python on_device.py FOLDER CASE...` runs every stage on the pretend device, and prints what
stalled it within a training rollout, and within an audit."""

import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pretend_device
import pytest
from plants import DOSING, TANK, dosing_table, tank_table
from toys import CLINIC, clinic_table, hurry

import worldmodel
from controllers.audit import Audit
from controllers.continuous import ContinuousController
from controllers.imagination import Imagination

TRAINER = {
    "accelerator": {"class_path": "pretend_device.Accelerator"},
    "strategy": {"class_path": "pretend_device.Strategy"},
    "max_epochs": 1,
    "limit_train_batches": 3,
}
EACH = pl.int_range(pl.len())
STAYS = clinic_table(60).with_columns(level=pl.when(EACH % 4 > 0).then("level"), p=1 / 3)
LIMITED = {
    "data": CLINIC,
    "constraints": {"spent": {"cost": "drug <> 'rest'", "limit": 1}},
    "rules": {"young": {"forbid": "age < 30 and drug = 'red'"}},
}
PLANT = tank_table(300).with_columns(
    level=pl.when(EACH % 9 > 0).then("level"),
    alarm=pl.when(pl.col("level") > 0).then(pl.lit("on")).otherwise(pl.lit("off")),
    pump=pl.Series(np.random.default_rng(0).choice(["slow", "fast"], 300)),
)
MIXED = {"observations": ["level", "alarm"], "actions": TANK["actions"] | {"pump": "categorical"}}
STEERED = {
    "data": TANK | MIXED | {"horizon": 4},
    "constraints": {"high": {"cost": "alarm = 'on'", "limit": 1}},
    "rules": {"slow": {"action": "valve", "max_change": 0.4}, "full": {"forbid": "valve > 1"}},
}
NOTED = CLINIC | {"annotations": "notes.csv"}
CASES = {
    "discrete": (STAYS, LIMITED),
    "continuous": (PLANT, STEERED),
    "episodic": (dosing_table(300), {"data": DOSING, "controller": {"class_path": "IQL"}}),
    "cpo": (
        STAYS,
        LIMITED
        | {"model": {"core": "none"}, "controller": {"class_path": "CPO"}}
        | {"finetune": {"gradient": "unrolled", "objective": "wis"}},
    ),
    "annotated": (
        STAYS,
        {"data": NOTED, "guard": {"kind": "neighbours"}, "finetune": {"objective": "c_pdis"}},
    ),
    "logged": (
        STAYS,
        {"data": CLINIC, "model": {"core": "ssm"}, "controller": {"class_path": "CQL"}}
        | {"guard": {"kind": "polynomial"}},
    ),
    "given": (STAYS, {"data": NOTED, "evaluate": {"policy_columns": ["p"] * 3}}),
    "streamed": (clinic_table(500), {"data": CLINIC | {"sample": 1000}}),
}


def run(folder, name):
    table, config = CASES[name]
    (patch := pytest.MonkeyPatch()).chdir(folder)
    hurry(patch)
    patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    patch.setattr("worldmodel.logs.limits.STREAMED_CELLS", 5000)
    table.write_parquet("logs.parquet")
    pl.DataFrame({"stay": range(60), "hour": 1, "drug": "red", "value": 0.5}).write_csv("notes.csv")
    config = config | {"data": config["data"] | {"path": "logs.parquet"}}
    config |= {
        s: config.get(s, {}) | {"trainer": TRAINER} for s in ("model", "controller", "finetune")
    }
    with pretend_device.Present():
        worldmodel.run(config, out=name)


if __name__ == "__main__":
    pretend_device.watch(Imagination, "step")
    pretend_device.watch(ContinuousController, "imagine")
    pretend_device.watch(Audit, "play")
    for case in sys.argv[2:]:
        run(Path(sys.argv[1]), case)
    print(json.dumps({name: sorted(places) for name, places in pretend_device.stalls.items()}))
