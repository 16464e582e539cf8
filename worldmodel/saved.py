"""Models on disk, as tensors and plain values. Loading runs no code from the folder."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from worldmodel.dynamics.model import Sizes, WorldModel
from worldmodel.errors import InputError
from worldmodel.guardian import Guard, Guardian
from worldmodel.logs.rulebook import Rulebook
from worldmodel.logs.schema import Schema
from worldmodel.networks import ActionValues
from worldmodel.policy import Policy
from worldmodel.rule import Rule
from worldmodel.support import SCORES

if TYPE_CHECKING:
    from worldmodel.env import SimulatorEnv, SimulatorVectorEnv
    from worldmodel.sb3 import SimulatorVecEnv

FORMAT = 2
"""The newest that can be read. Only `model.json` has changed since format 1."""
ADDED_IN_2 = re.compile(r"ensemble\.|starts\.|.*\.(derived|trend|mixing|share|credit)$")
"""Untrained, these parts change nothing, so a model of format 1 acts as it did."""


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"{path}: missing or damaged. Restore it, or run its stage again with --overwrite."
        ) from error


def write_json(path: Path, values: dict[str, Any]) -> None:
    text = json.dumps({"format": 1} | values, indent=2, allow_nan=False)
    path.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    with _reading(path):
        values = json.loads(path.read_text(encoding="utf-8"))
        if values["format"] not in range(1, FORMAT + 1):
            raise InputError(f"{path}: format {values['format']} needs a newer worldmodel.")
    return values


def write_weights(path: Path, module: nn.Module) -> None:
    path.write_bytes(
        save({name: t.clone().contiguous() for name, t in module.state_dict().items()})
    )


def read_weights(path: Path, module: nn.Module, absent: dict[str, Tensor] | None = None) -> None:
    with _reading(path):
        module.load_state_dict((absent or {}) | load_file(path))


def save_model(folder: Path, model: WorldModel) -> None:
    described = {"schema": model.schema.model_dump(), "sizes": model.sizes.model_dump()}
    write_json(folder / "model.json", {"format": FORMAT} | described)
    write_weights(folder / "model.safetensors", model)


def load_model(folder: Path) -> WorldModel:
    """The model in a stage's folder, frozen."""
    with _reading(folder / "model.json"):
        described = read_json(folder / "model.json")
        model = WorldModel(Schema(**described["schema"]), Sizes(**described["sizes"]))
    untrained = {name: t for name, t in model.state_dict().items() if ADDED_IN_2.match(name)}
    read_weights(
        folder / "model.safetensors", model, untrained if described["format"] == 1 else None
    )
    return model.eval().requires_grad_(False)


def load_values(path: Path, model: WorldModel, prefix: str) -> ActionValues:
    """The action values whose weights have this prefix in the file."""
    with _reading(path):
        found = load_file(path)
        weights = {
            name.removeprefix(prefix): found[name] for name in found if name.startswith(prefix)
        }
        n_cells, width = len(weights["table"]), weights["value.weight"].shape[1]
        values = ActionValues(model.encoder.belief_size, n_cells, model.schema.n_actions, width)
        values.load_state_dict(weights)
    return values.requires_grad_(False)


def save_guard(folder: Path, guard: Guard, limits: dict[str, Any]) -> None:
    """With what training found about each of the `limits`."""
    described = None
    if guardian := guard.guardian:
        kind = next(name for name, kind in SCORES.items() if kind is type(guardian.score))
        described = {"kind": kind, "threshold": guardian.threshold, "rate": guardian.rate}
        write_weights(folder / "guardian.safetensors", guardian.score)
    values = {"rules": guard.rulebook.texts, "guardian": described, "limits": limits}
    write_json(folder / "guard.json", values)


def load_guard(folder: Path, schema: Schema) -> Guard:
    """A rule without prices is of a release without guards. Any other must have its files."""
    with (
        _reading(folder / "rule.safetensors"),
        safe_open(folder / "rule.safetensors", "pt") as rule,
    ):
        if "price" not in rule.keys():  # noqa: SIM118
            return Guard(Rulebook(schema, {}))
    with _reading(folder / "guard.json"):
        values = read_json(folder / "guard.json")
        rulebook, described = Rulebook(schema, values["rules"]), values["guardian"]
    if described is None:
        return Guard(rulebook)
    with _reading(path := folder / "guardian.safetensors"):
        score = SCORES[described["kind"]](**load_file(path))
        return Guard(rulebook, Guardian(schema, score, described["threshold"], described["rate"]))


def load_rule(folder: Path, model: WorldModel) -> Rule:
    with _reading(path := folder / "rule.safetensors"):
        n_costs = len(load_file(path).get("price", ()))
    costs = [load_values(path, model, f"costs.{i}.") for i in range(n_costs)]
    rule = Rule(load_values(path, model, "values."), model.schema.action_shape, costs=costs)
    read_weights(path, rule, {"price": rule.price})
    return rule


@dataclass(frozen=True)
class Run:
    """A run folder, as its last finished stage left it."""

    path: Path
    stage: str
    """`model`, `controller` or `finetune`."""
    model: WorldModel
    rule: Rule | None
    results: dict[str, Any] | None
    """The contents of `results.json`, once the run is evaluated."""

    @property
    def critic(self) -> ActionValues:
        """The controller's own values of its actions, as planned in the model."""
        return load_values(self.path / self.stage / "planner.safetensors", self.model, "critic.")

    @property
    def tuning(self) -> dict[str, Any] | None:
        """What the validation logs said of fine-tuning, if it has run."""
        if self.stage != "finetune":
            return None
        outcome = read_json(self.path / self.stage / "outcome.json")
        return {key: value for key, value in outcome.items() if key != "format"}

    @property
    def limits(self) -> dict[str, Any]:
        """What training found about each constraint, in the model."""
        path = self.path / self.stage / "guard.json"
        return read_json(path)["limits"] if path.exists() else {}

    @property
    def policy(self) -> Policy:
        if self.rule is None:
            raise InputError(f"{self.path}: no controller is trained yet. Run fit-controller.")
        return Policy(self.model, self.rule)

    def env(self) -> "SimulatorEnv":
        """The learned simulator, for any Gymnasium agent."""
        from worldmodel.env import SimulatorEnv

        return SimulatorEnv(self.model)

    def vector_env(self, num_envs: int) -> "SimulatorVectorEnv":
        """The same, with many episodes in one batch."""
        from worldmodel.env import SimulatorVectorEnv

        return SimulatorVectorEnv(self.model, num_envs)

    def sb3_env(self, num_envs: int) -> "SimulatorVecEnv":
        """That batch as a Stable-Baselines3 `VecEnv`."""
        from worldmodel.sb3 import SimulatorVecEnv

        return SimulatorVecEnv(self.vector_env(num_envs))


def load_run(path: Path, stage: str | None = None) -> Run:
    """As its last finished stage left it, or an earlier `stage`."""
    finished = [stage for stage in ("model", "controller", "finetune") if (path / stage).is_dir()]
    if not finished:
        raise InputError(f"{path}: not a run folder with a finished stage. Run fit-model first.")
    stage, results = stage or finished[-1], path / "results.json"
    model = load_model(path / ("finetune" if stage == "finetune" else "model"))
    rule = None
    if stage != "model":
        rule, model.guard = load_rule(path / stage, model), load_guard(path / stage, model.schema)
    return Run(path, stage, model, rule, read_json(results) if results.exists() else None)
