"""The `data` section of a config."""

import re
import zoneinfo
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    FiniteFloat,
    PositiveInt,
    model_serializer,
    model_validator,
)

from worldmodel.errors import InputError
from worldmodel.logs.features import Role

Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
SECONDS = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86_400}
DURATION = re.compile(rf"((?=[\d.]*[1-9])\d+\.?\d*) ?({'|'.join(SECONDS)})", re.IGNORECASE)


class Section(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """Part of a config. A key that it does not know is an error."""


class Action(Section):
    """A dose with `bins` or `edges`, a number from `low` to `high`, or else a choice of values."""

    bins: int | None = Field(None, ge=2)
    edges: list[FiniteFloat] | None = Field(None, min_length=1)
    low: FiniteFloat | None = None
    high: FiniteFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _forms(cls, value: object) -> object:
        keys = {k for k, v in value.items() if v is not None} if isinstance(value, dict) else None
        if value != "categorical" and keys not in ({"bins"}, {"edges"}, {"low", "high"}):
            raise ValueError(
                "write categorical, {bins: 5}, {edges: [...]} or {low: 0, high: 1}. "
                "A limit on moves goes under rules"
            )
        return {} if value == "categorical" else value

    @model_validator(mode="after")
    def _ascending(self) -> Self:
        if self.edges and self.edges != sorted(set(self.edges)):
            raise ValueError("edges must rise from left to right")
        if self.low is not None and self.high is not None and self.low >= self.high:
            raise ValueError("low must be below high")
        return self

    @model_serializer
    def _as_written(self) -> str | dict[str, object]:
        return {key: value for key, value in self if value is not None} or "categorical"

    @property
    def is_continuous(self) -> bool:
        return self.low is not None

    @property
    def is_dose(self) -> bool:
        return bool(self.bins or self.edges or self.is_continuous)


class Events(Section):
    """How a long table of events, or a wide one with uneven times, becomes steps."""

    step: FiniteFloat | str = Field(union_mode="left_to_right")
    code: str | None = None
    value: str | None = None
    rates: Names = []
    amounts: Names = []
    quality: str | None = None
    good: Names = ["good", "ok", "192", "true"]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.code) != bool(self.value):
            raise ValueError("give both the `code` and the `value` column, or neither")
        if both := set(self.rates) & set(self.amounts):
            raise ValueError(f"{min(both)!r} is listed as a rate and as an amount")
        if not (DURATION.fullmatch(self.step) if isinstance(self.step, str) else self.step > 0):
            raise ValueError("write step as a number above 0, or with a unit: 30s, 5min, 4h or 1d")
        return self

    def length(self, is_dated: bool) -> float:
        """The step, in seconds for dates and otherwise in the time column's units."""
        if isinstance(self.step, str) and is_dated and (found := DURATION.fullmatch(self.step)):
            return float(found[1]) * SECONDS[found[2].lower()]
        if isinstance(self.step, str) or is_dated:
            how = "with a unit, as in 4h" if is_dated else "as a number, in the time column's units"
            raise InputError(f"data.events.step: for these times, write it {how}.")
        return self.step


class DataConfig(Section):
    """What the table's columns mean. docs/config.md describes each key."""

    path: str | None = None
    episode: str | None = None
    group: str | None = None
    time: str | None = None
    timing: Literal["observe_then_act", "same_window"]
    observations: Names = Field(min_length=1)
    context: Names = []
    exogenous: Names = []
    setpoints: dict[str, str] = {}
    categorical: Names = []
    actions: dict[str, Action] = Field(min_length=1)
    allowed: dict[str, list[str | None]] = {}
    reward: str | None = None
    outcome: str | None = None
    terminated: str | None = None
    horizon: PositiveInt | None = None
    gap: FiniteFloat = Field(1.75, gt=1)
    propensity: str | None = None
    annotations: str | None = None
    annotations_follow: Literal["logged", "target"] | None = None
    allow_leaks: Names = []
    sample: int | None = Field(None, ge=1000)
    decimal: Literal[".", ","] | None = None
    time_format: str | None = None
    time_zone: str | None = None
    missing: Names = []
    events: Events | None = None

    @model_validator(mode="before")
    @classmethod
    def _events_fix_the_timing(cls, value: object) -> object:
        """Their steps are made here, so either word means the same decisions."""
        if isinstance(value, dict) and value.get("events"):
            return value | {"timing": "same_window"}
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.reward is None and self.outcome is None:
            raise ValueError("give a reward, an outcome or both")
        if self.time_zone and self.time_zone not in zoneinfo.available_timezones():
            raise ValueError(f"{self.time_zone!r} is not a time zone. Write one like Europe/Berlin")
        if self.events and (self.annotations or self.allowed or not self.time):
            raise ValueError("events need `time`, and take no annotations or masks")
        if self.annotations and not self.time:
            raise ValueError("annotations are matched by episode and time, so give `time`")
        if self.episode is None and (
            key := self._first_given("group", "outcome", "terminated", "sample")
        ):
            raise ValueError(f"one series has no {key}. Name the `episode` column, or remove it")
        if self.is_continuous and self.annotations:
            raise ValueError("annotations need episodes, and actions that are choices or bins")
        if self.setpoints and not self.is_continuous:
            raise ValueError("setpoints need a continuous action or one series. Use exogenous")
        if stray := set(self.setpoints.values()) - set(self.observations):
            raise ValueError(f"a setpoint is for {min(stray)!r}, which is not an observation")
        names = [*self.observations, *self.context, *self.replayed, *self.actions]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(
                f"{repeated[0]!r} is listed twice. Give each column one role; "
                "earlier actions are always part of the history"
            )
        for key in ("categorical", "allow_leaks"):
            if stray := set(getattr(self, key)) - set(names):
                raise ValueError(f"{key} lists {min(stray)!r}, which has no role")
        if stray := set(self.allowed) - {n for n, a in self.actions.items() if not a.is_continuous}:
            raise ValueError(f"allowed lists {min(stray)!r}, which is not an action with choices")
        others = {*self.actions, *self.categorical}
        if both := set(self.masks) & (set(names) if self.timing == "same_window" else others):
            raise ValueError(
                f"{min(both)!r} is a mask, which the policy sees. Remove its other role"
            )
        return self

    def _first_given(self, *keys: str) -> str | None:
        return next((key for key in keys if getattr(self, key)), None)

    @property
    def is_continuous(self) -> bool:
        """Whether the logs go to the stages for continuous control."""
        return self.episode is None or any(a.is_continuous for a in self.actions.values())

    @property
    def replayed(self) -> list[str]:
        """The exogenous columns, among them each setpoint that is not listed otherwise."""
        listed = {*self.context, *self.exogenous}
        return [*self.exogenous, *(name for name in self.setpoints if name not in listed)]

    @property
    def masks(self) -> list[str]:
        return list(dict.fromkeys(n for names in self.allowed.values() for n in names if n))

    @property
    def roles(self) -> dict[str, Role]:
        """The columns that a policy sees, observations first."""
        named = {*self.observations, *self.context, *self.replayed}
        listed: dict[Role, list[str]] = {
            "observation": [*self.observations, *(n for n in self.masks if n not in named)],
            "context": self.context,
            "exogenous": self.replayed,
        }
        return {name: role for role, names in listed.items() for name in names}

    @property
    def columns(self) -> list[str]:
        """Every column that is named outside an expression."""
        optional = [self.episode, self.group, self.time, self.terminated, self.propensity]
        if self.events and self.events.code:
            return [*filter(None, [*optional, self.events.code, self.events.value])]
        return [*filter(None, optional), *self.roles, *self.actions]
