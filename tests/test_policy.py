import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from toys import CLINIC, clinic_table, messy_logs, random_model

import worldmodel
from worldmodel import InputError
from worldmodel.beliefs import Beliefs
from worldmodel.logs.config import DataConfig
from worldmodel.logs.reading import read_logs
from worldmodel.networks import ActionValues
from worldmodel.policy import Policy
from worldmodel.rule import Rule

PATIENTS = {"culture": ["red", "Blue"], "level": [9.5, None], "age": [40, 70]}


def test_act_gives_exactly_the_policy_that_is_evaluated(clinic_run):
    table = clinic_table()
    policy, logs = clinic_run.policy, read_logs(DataConfig(**CLINIC), frame=table)
    evaluated = clinic_run.rule(Beliefs.of(clinic_run.model, logs.episodes, 1.0).situation)
    state, taken = policy.start(6000), None
    for hour, rows in enumerate(table.partition_by("hour")):
        _, state = policy.act(rows.to_dict(), state, taken=taken)
        taken = {"drug": rows["drug"]}
        torch.testing.assert_close(state.probabilities, evaluated[hour:18_000:3], atol=1e-3, rtol=0)


def test_a_seed_repeats_and_a_state_can_be_used_twice():
    logs = messy_logs(horizon=1)
    model = random_model(logs)
    values = ActionValues(model.encoder.belief_size, 5, 6, 4)
    values.table.data[:, 5] = 100
    policy = Policy(model, Rule(values, logs.schema.action_shape))
    seen = {name: column[:200] for name, column in logs.columns.items()}
    first, state = policy.act(seen, policy.start(200, seed=1))
    assert set(first["a"]) == {"on"}
    assert set(first["dose"]) == {logs.schema.actions[1].values[2]}

    # Past the horizon, the choice is logged practice's.
    again = [policy.act(seen, state)[0]["dose"] for _ in range(2)]
    other_seed = policy.act(seen, policy.act(seen, policy.start(200, seed=2))[1])[0]["dose"]
    assert np.array_equal(*again)
    assert not np.array_equal(again[0], other_seed)


def test_advice_uses_memory_and_the_users_words(clinic_run):
    policy = clinic_run.policy
    first, state = policy.act(PATIENTS, policy.start(2))
    second, _ = policy.act(PATIENTS | {"culture": ["pending"] * 2, "level": [10, 10]}, state)
    assert (first["drug"][0], second["drug"].tolist()) == ("rest", ["red", "blue"])


@pytest.mark.parametrize(
    ("observation", "taken", "message"),
    [
        ({"culture": ["red", "red"], "age": [1, 2]}, None, "'level' is missing"),
        (PATIENTS | {"level": [1.0]}, None, "each of the state's 2 episodes"),
        (PATIENTS | {"level": np.ones((2, 3))}, None, "each of the state's 2 episodes"),
        (PATIENTS | {"level": ["high", 2]}, None, "'high' is not a finite number"),
        (PATIENTS, {"drug": ["red", "green"]}, "'green' is not an action"),
        (PATIENTS, {"drug": [None, "green"]}, "'green' is not an action"),
    ],
)
def test_bad_observations_are_refused(clinic_run, observation, taken, message):
    with pytest.raises(InputError, match=message):
        clinic_run.policy.act(observation, clinic_run.policy.start(2), taken=taken)


def test_a_deployed_policy_ignores_the_users_own_modules(clinic_run, tmp_path):
    for name in ("evaluation", "controllers", "lightning"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    script = f"""import worldmodel
policy = worldmodel.load({str(clinic_run.path)!r}).policy
print(policy.act({PATIENTS!r}, policy.start(2))[0]["drug"][0])"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("rest\n", "")


def test_damaged_and_newer_folders_get_a_message(clinic_run, tmp_path):
    with pytest.raises(InputError, match="not a run folder"):
        worldmodel.load(tmp_path)
    copy = shutil.copytree(clinic_run.path, tmp_path / "run") / "finetune"
    (copy / "rule.safetensors").write_bytes(b"broken")
    with pytest.raises(InputError, match=r"rule\.safetensors: missing or damaged"):
        worldmodel.load(copy.parent)
    (copy / "model.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(InputError, match="newer"):
        worldmodel.load(copy.parent)
