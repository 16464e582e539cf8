"""A whole config: a YAML file or a preset, with overrides, checked before anything runs."""

import copy
import difflib
import glob
import io
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, Field, PositiveInt, PrivateAttr, ValidationError, model_validator
from ruamel.yaml import YAML, YAMLError

from worldmodel.errors import InputError
from worldmodel.logs.config import DataConfig, Section
from worldmodel.logs.sheets import plain
from worldmodel.processes import ProcessConfig
from worldmodel.safety import Constraint, GuardConfig, HardRule

PATH_KEYS = ("data.path", "data.annotations", "process.path")
TEXT_KEYS = {*PATH_KEYS, "data.reward", "data.outcome", "data.time_format", "data.decimal"}


class EvaluateConfig(Section):
    resamples: int = Field(default=2000, ge=200, le=100_000)
    policy_columns: list[str] | None = Field(default=None, min_length=1)
    folds: int = Field(default=2, ge=2, le=20)
    impute_annotations: bool = False
    trust_annotations: bool = False
    severity: str | None = None
    show_rows: bool = False


class TrainerConfig(Section):
    """Lightning's settings, for every stage that does not give its own."""

    accelerator: str | None = None
    devices: int | list[int] | Literal["auto"] | None = None
    num_nodes: PositiveInt | None = None


class Config(Section):
    discount: float = Field(0.99, gt=0, le=1)
    seed: int | None = Field(None, ge=0, lt=2**31)
    """Unless given: the run folder's, or 0."""
    data: DataConfig
    process: ProcessConfig | None = None
    constraints: dict[str, Constraint] = {}
    rules: dict[str, HardRule] = {}
    guard: GuardConfig = GuardConfig()
    trainer: TrainerConfig = TrainerConfig()
    model: dict[str, Any] = {}
    controller: dict[str, Any] = {}
    finetune: dict[str, Any] = {}
    evaluate: EvaluateConfig = EvaluateConfig()
    provenance: dict[str, Any] = {}
    """Written by a run, so that its `config.yaml` is itself a config. Never read as a setting."""
    _source: str = PrivateAttr("the config")

    @property
    def source(self) -> str:
        return self._source

    @model_validator(mode="after")
    def _severity_is_seen(self) -> Self:
        if self.evaluate.severity and self.evaluate.severity not in self.data.roles:
            raise ValueError("evaluate.severity must be one of the columns that the policy sees")
        return self

    @property
    def severity(self) -> str | None:
        """The column that the report groups doses by."""
        sofa = (name for name in self.data.roles if plain(name) in ("sofa", "o:sofa"))
        return self.evaluate.severity or next(sofa, None)

    @property
    def move_limits(self) -> dict[str, tuple[str, float]]:
        """The rules that limit a continuous action's moves: each one's column and limit."""
        levers = {plain(name): name for name, a in self.data.actions.items() if a.is_continuous}
        return {
            name: (levers[plain(rule.action)], rule.max_change)
            for name, rule in self.rules.items()
            if rule.action and plain(rule.action) in levers and rule.max_change is not None
        }


def presets() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel carries the presets inside the package. A checkout keeps them beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_yaml(text: str | bytes, source: object) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise InputError(
            f"{source}{where}: not valid YAML ({problem or 'save it as UTF-8'}). "
            "Check the indentation, and put quotes around expressions."
        ) from error


def to_yaml(values: Mapping[str, Any]) -> str:
    yaml, text = YAML(pure=True), io.StringIO()
    yaml.dump(dict(values), text)
    return text.getvalue()


def parse_override(key: str, text: str) -> Any:
    is_text = key in TEXT_KEYS or key.endswith((".cost", ".forbid"))
    return text if is_text and text != "null" else read_yaml(text, f"--{key}")


def load_config(
    source: str | PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any]
) -> Config:
    """Paths in a file start from its folder; those in overrides, from the working directory."""
    if isinstance(source, Mapping):
        name, values, folder = "the config", copy.deepcopy(dict(source)), Path()
    else:
        name = str(source)
        path = Path(name) if Path(name).is_file() else presets().get(name)
        if path is None:
            raise InputError(
                f"{name}: no such file or preset. The presets: {', '.join(presets())}."
            )
        values, folder = read_yaml(path.read_bytes(), name), path.parent
    if not isinstance(values, dict):
        raise InputError(f"{name}: not a config. It needs a `data:` section with the table's keys.")

    values = {key: value for key, value in values.items() if value is not None}
    for key, value in overrides.items():
        _set(values, key, value)
    for key in PATH_KEYS:
        section, last = values.get(key.split(".")[0]), key.split(".")[1]
        if isinstance(section, dict) and isinstance(section.get(last), str | PathLike):
            section[last] = _absolute(Path() if key in overrides else folder, section[last])
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{name}: {_explain(error)}") from None
    config._source = name
    return config


def _absolute(folder: Path, pattern: str) -> str:
    given, base = Path(pattern).expanduser(), folder.resolve()
    is_glob = not (base / given).exists() and set("*?[") & set(str(given))
    return str(Path(glob.escape(str(base)) if is_glob else base) / given)


def _set(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    for section in sections:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    values[last] = value


NEEDED = {
    "data.events.step": "Give the length of a step, such as 4h, 5min or 10s.",
    "data.actions": "Name each action column, as in {dose: {bins: 5}, mode: categorical, "
    "valve: {low: 0, high: 1}}.",
    "data.timing": "Write observe_then_act if a row holds what was known before its action, or "
    "same_window if its observations were averaged while the action was applied.",
}


def _explain(error: ValidationError) -> str:
    # A misspelled key is also a missing one, and the misspelling is the more useful to hear of.
    first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    key = ".".join(map(str, first["loc"])).removesuffix(".float").removesuffix(".int")
    if first["type"] == "extra_forbidden":
        known = _keys_beside(first["loc"])
        close = difflib.get_close_matches(str(first["loc"][-1]).lower(), known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The keys there are: {', '.join(known)}."
        return f"unknown key {key}. {hint}"
    if first["type"] == "missing" or (key in NEEDED and first["input"] is None):
        return f"{key} is missing. {NEEDED.get(key, 'Add it.')}"
    if first["type"] == "model_type":
        return f"{key} holds keys and values: {', '.join(_keys_beside((*first['loc'], '')))}."
    problem = first["msg"].removeprefix("Value error, ")
    return f"{key}: {problem[0].lower()}{problem[1:]}.".removeprefix(": ")


def _keys_beside(location: tuple[int | str, ...]) -> list[str]:
    section: Any = Config
    parts = iter(location[:-1])
    for part in parts:
        if part in section.model_fields:
            kind = section.model_fields[part].annotation
            kinds = (k for k in (kind, *get_args(kind)) if isinstance(k, type))
            section = next(k for k in kinds if issubclass(k, BaseModel))
            if get_origin(kind) is dict:
                next(parts, None)  # A name of the user's own.
    return [key for key in section.model_fields if key != "provenance"]
