"""A run folder of continuous control."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from worldmodel import storage
from worldmodel.continuous.actor import Actor, Law
from worldmodel.continuous.effects import Effect
from worldmodel.continuous.model import ContinuousModel, Sizes
from worldmodel.continuous.pilot import Pilot
from worldmodel.continuous.policy import ContinuousPolicy
from worldmodel.errors import InputError
from worldmodel.guardian import Guard
from worldmodel.logs.rulebook import Rulebook
from worldmodel.logs.schema import Schema
from worldmodel.runs import BaseRun
from worldmodel.what_if import Forecast, in_continuous, read_plans, summarise

if TYPE_CHECKING:
    from worldmodel.continuous.env import ContinuousVectorEnv


def save_model(folder: Path, model: ContinuousModel, effects: dict[str, Effect]) -> None:
    described = {
        "format": storage.CONTINUOUS,
        "schema": model.schema.model_dump(),
        "sizes": model.sizes.model_dump(),
        "effects": {name: effect.model_dump() for name, effect in effects.items()},
    }
    storage.write_json(folder / "model.json", described)
    storage.write_weights(folder / "model.safetensors", model)


def save_actor(folder: Path, actor: Actor) -> None:
    storage.write_json(folder / "law.json", actor.law.model_dump())
    storage.write_weights(folder / "actor.safetensors", actor)


@dataclass(frozen=True)
class ContinuousRun(BaseRun):
    model: ContinuousModel
    effects: dict[str, Effect]
    """For each action column: whether its effect could be learned, and its step responses."""
    pilot: Pilot
    """Before `fit-controller`, it is the model's copy of practice."""

    @classmethod
    def open(cls, path: Path, stage: str) -> "ContinuousRun":
        folder = path / ("finetune" if stage == "finetune" else "model")
        with storage.reading(folder / "model.json"):
            described = storage.read_json(folder / "model.json")
            model = ContinuousModel(Schema(**described["schema"]), Sizes(**described["sizes"]))
            effects = {name: Effect(**values) for name, values in described["effects"].items()}
        storage.read_weights(folder / "model.safetensors", model)
        if stage == "model":
            actor = Actor(model, Law(width=1, base="practice"))
            guard = Guard(Rulebook(model.schema, {}))
        else:
            with storage.reading(path / stage / "law.json"):
                actor = Actor(model, Law(**storage.read_json(path / stage / "law.json")))
            storage.read_weights(path / stage / "actor.safetensors", actor)
            guard = storage.load_guard(path / stage, model.schema)
        pilot = Pilot(model, actor, guard).eval().requires_grad_(False)
        return cls(path, stage, storage.read_results(path), model, effects, pilot)

    @property
    def policy(self) -> ContinuousPolicy:
        self._require_controller()
        return ContinuousPolicy(self.pilot)

    @torch.no_grad()
    def what_if(self, history: Any, actions: Mapping[str, Any], seed: int = 0) -> Forecast:
        """As `Run.what_if`. Plans may not differ in an action whose effect was not learned."""
        schema = self.model.schema
        logs, _ = self._histories(history, schema, one=True)
        plans = read_plans(actions, schema, logs.latest[-1])
        held = [
            (i, c.name) for i, c in enumerate(schema.controls) if not self.effects[c.name].learnable
        ]
        for i, name in held:
            if len({tuple(plan.actions[:, i].tolist()) for plan in plans.values()}) > 1:
                raise InputError(
                    f"The plans differ in {name!r}, whose effect these logs cannot tell. "
                    f"{self.effects[name].reason}"
                )
        courses = {
            name: in_continuous(self.pilot, logs, plan, seed) for name, plan in plans.items()
        }
        return summarise(schema, courses, vouched=not held)

    def vector_env(self, num_envs: int) -> "ContinuousVectorEnv":
        from worldmodel.continuous.env import ContinuousVectorEnv

        return ContinuousVectorEnv(self.pilot, num_envs)
