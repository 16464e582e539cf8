"""A run folder with discrete actions, and opening a folder of either kind."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from worldmodel import storage
from worldmodel.continuous.saved import ContinuousRun
from worldmodel.dynamics.model import Sizes, WorldModel
from worldmodel.errors import InputError
from worldmodel.guardian import Guard
from worldmodel.logs.rulebook import Rulebook
from worldmodel.logs.schema import Schema
from worldmodel.networks import ActionValues
from worldmodel.policy import Policy
from worldmodel.rule import Rule
from worldmodel.runs import BaseRun
from worldmodel.storage import read_json, read_weights, reading, write_json, write_weights
from worldmodel.what_if import Forecast, in_discrete, read_plans, summarise

if TYPE_CHECKING:
    from worldmodel.env import SimulatorVectorEnv

ADDED_IN_2 = re.compile(r"ensemble\.|starts\.|.*\.(derived|trend|mixing|share|credit)$")
"""Untrained, these parts change nothing, so a model of format 1 acts as it did."""


def save_model(folder: Path, model: WorldModel) -> None:
    described = {"schema": model.schema.model_dump(), "sizes": model.sizes.model_dump()}
    write_json(folder / "model.json", {"format": storage.DISCRETE} | described)
    write_weights(folder / "model.safetensors", model)


def load_model(folder: Path) -> WorldModel:
    """The model in a stage's folder, frozen."""
    with reading(folder / "model.json"):
        described = read_json(folder / "model.json")
        model = WorldModel(Schema(**described["schema"]), Sizes(**described["sizes"]))
    untrained = {name: t for name, t in model.state_dict().items() if ADDED_IN_2.match(name)}
    read_weights(
        folder / "model.safetensors", model, untrained if described["format"] == 1 else None
    )
    return model.eval().requires_grad_(False)


def load_values(path: Path, model: WorldModel, prefix: str) -> ActionValues:
    """The action values whose weights have this prefix in the file."""
    with reading(path):
        found = load_file(path)
        weights = {
            name.removeprefix(prefix): found[name] for name in found if name.startswith(prefix)
        }
        n_cells, width = len(weights["table"]), weights["value.weight"].shape[1]
        values = ActionValues(model.encoder.belief_size, n_cells, model.schema.n_actions, width)
        values.load_state_dict(weights)
    return values.requires_grad_(False)


def load_guard(folder: Path, schema: Schema) -> Guard:
    """A rule without prices is of a release without guards. Any other must have its files."""
    with (
        reading(folder / "rule.safetensors"),
        safe_open(folder / "rule.safetensors", "pt") as rule,
    ):
        if "price" not in rule.keys():  # noqa: SIM118
            return Guard(Rulebook(schema, {}))
    return storage.load_guard(folder, schema)


def load_rule(folder: Path, model: WorldModel) -> Rule:
    with reading(path := folder / "rule.safetensors"):
        n_costs = len(load_file(path).get("price", ()))
    costs = [load_values(path, model, f"costs.{i}.") for i in range(n_costs)]
    rule = Rule(load_values(path, model, "values."), model.schema.action_shape, costs=costs)
    read_weights(path, rule, {"price": rule.price})
    return rule


@dataclass(frozen=True)
class Run(BaseRun):
    model: WorldModel
    rule: Rule | None

    @property
    def critic(self) -> ActionValues:
        """The controller's own values of its actions, as planned in the model."""
        return load_values(self.path / self.stage / "planner.safetensors", self.model, "critic.")

    @property
    def policy(self) -> Policy:
        self._require_controller()
        assert self.rule
        return Policy(self.model, self.rule)

    @torch.no_grad()
    def what_if(self, history: Any, actions: Mapping[str, Any], seed: int = 0) -> Forecast:
        """From one episode's rows so far, the course under a plan, or under several by name.

        A plan maps each action column to its next values.
        """
        schema = self.model.schema
        logs, _ = self._histories(history, schema, one=True)
        plans = read_plans(actions, schema, logs.latest[-1])
        courses = {name: in_discrete(self.model, logs, plan, seed) for name, plan in plans.items()}
        return summarise(schema, courses, vouched=True)

    def vector_env(self, num_envs: int) -> "SimulatorVectorEnv":
        from worldmodel.env import SimulatorVectorEnv

        return SimulatorVectorEnv(self.model, num_envs)


def last_stage(path: Path) -> str:
    finished = [stage for stage in ("model", "controller", "finetune") if (path / stage).is_dir()]
    if not finished:
        raise InputError(f"{path}: not a run folder with a finished stage. Run fit-model first.")
    return finished[-1]


def load_run(path: Path, stage: str | None = None) -> Run:
    """As its last finished stage left it, or an earlier `stage`."""
    stage, rule = stage or last_stage(path), None
    model = load_model(path / ("finetune" if stage == "finetune" else "model"))
    if stage != "model":
        rule, model.guard = load_rule(path / stage, model), load_guard(path / stage, model.schema)
    return Run(path, stage, storage.read_results(path), model, rule)


def open_run(path: Path) -> Run | ContinuousRun:
    stage = last_stage(path)
    if read_json(path / "model" / "model.json")["format"] == storage.CONTINUOUS:
        return ContinuousRun.open(path, stage)
    return load_run(path, stage)
