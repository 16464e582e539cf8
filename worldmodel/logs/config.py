"""The `data` section of a config."""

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

from worldmodel.logs.schema import Role

Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class Section(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """Part of a config. A key that it does not know is an error."""


class Action(Section):
    """A dose with `bins` or `edges`; with neither, a choice among the column's values."""

    bins: int | None = Field(None, ge=2)
    edges: list[FiniteFloat] | None = Field(None, min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _forms(cls, value: object) -> object:
        if isinstance(value, dict) and {"low", "high"} & set(value):
            raise ValueError(
                "continuous actions are not supported. Give {bins: 5} or {edges: [...]}"
            )
        if value != "categorical" and not (isinstance(value, dict) and len(value) == 1):
            raise ValueError("write categorical, {bins: 5} or {edges: [...]}")
        return {} if value == "categorical" else value

    @model_validator(mode="after")
    def _ascending(self) -> Self:
        if self.edges and self.edges != sorted(set(self.edges)):
            raise ValueError("edges must rise from left to right")
        return self

    @model_serializer
    def _as_written(self) -> str | dict[str, object]:
        return (
            {"bins": self.bins}
            if self.bins
            else {"edges": self.edges}
            if self.edges
            else "categorical"
        )

    @property
    def is_dose(self) -> bool:
        return bool(self.bins or self.edges)


class DataConfig(Section):
    """What the table's columns mean. docs/config.md describes each key."""

    path: str | None = None
    episode: str
    group: str | None = None
    time: str | None = None
    timing: Literal["observe_then_act", "same_window"]
    observations: Names = Field(min_length=1)
    context: Names = []
    exogenous: Names = []
    categorical: Names = []
    actions: dict[str, Action] = Field(min_length=1)
    allowed: dict[str, list[str | None]] = {}
    reward: str | None = None
    outcome: str | None = None
    terminated: str | None = None
    horizon: PositiveInt | None = None
    propensity: str | None = None
    annotations: str | None = None
    annotations_follow: Literal["logged", "target"] | None = None
    decimal: Literal[".", ","] | None = None
    time_format: str | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.reward is None and self.outcome is None:
            raise ValueError("give a reward, an outcome or both")
        if self.annotations and not self.time:
            raise ValueError("annotations are matched by episode and time, so give `time`")
        names = [*self.observations, *self.context, *self.exogenous, *self.actions]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(
                f"{repeated[0]!r} is listed twice. Give each column one role; "
                "earlier actions are always part of the history"
            )
        if stray := set(self.categorical) - set(names):
            raise ValueError(f"categorical lists {min(stray)!r}, which has no role")
        if stray := set(self.allowed) - set(self.actions):
            raise ValueError(f"allowed lists {min(stray)!r}, which is not an action")
        others = {*self.actions, *self.categorical}
        if both := set(self.masks) & (set(names) if self.timing == "same_window" else others):
            raise ValueError(
                f"{min(both)!r} is a mask, which the policy sees. Remove its other role"
            )
        return self

    @property
    def masks(self) -> list[str]:
        return list(dict.fromkeys(n for names in self.allowed.values() for n in names if n))

    @property
    def roles(self) -> dict[str, Role]:
        """The columns that a policy sees, observations first."""
        named = {*self.observations, *self.context, *self.exogenous}
        listed: dict[Role, list[str]] = {
            "observation": [*self.observations, *(n for n in self.masks if n not in named)],
            "context": self.context,
            "exogenous": self.exogenous,
        }
        return {name: role for role, names in listed.items() for name in names}

    @property
    def columns(self) -> list[str]:
        """Every column that is named outside an expression."""
        optional = [self.group, self.time, self.terminated, self.propensity]
        return [self.episode, *filter(None, optional), *self.roles, *self.actions]
