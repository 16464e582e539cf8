"""The `constraints`, `rules` and `guard` sections of a config."""

from typing import Literal, Self

from pydantic import (
    Field,
    FiniteFloat,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from worldmodel.logs.config import Section


class Constraint(Section):
    """A limit on the expected undiscounted total of a cost in an episode."""

    cost: str
    limit: FiniteFloat | Literal["logged"]
    margin: FiniteFloat = Field(default=3.0, ge=0)
    """Standard errors by which training stays below the limit."""

    @field_validator("limit", mode="wrap")
    @classmethod
    def _one_message(cls, value: object, parse: ValidatorFunctionWrapHandler) -> object:
        try:
            return parse(value)
        except ValidationError:
            raise ValueError("write a number, or logged") from None


class HardRule(Section):
    """A condition that no action may meet, or a limit on the change in one dose."""

    forbid: str | None = None
    action: str | None = None
    max_change: FiniteFloat | None = Field(default=None, ge=0)

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if {key for key, value in self if value is not None} not in (
            {"forbid"},
            {"action", "max_change"},
        ):
            raise ValueError("write {forbid: CONDITION} or {action: COLUMN, max_change: NUMBER}")
        return self

    @property
    def condition(self) -> str:
        if self.action is None or self.max_change is None:
            return self.forbid or ""
        name = self.action.replace('"', '""')
        # The allowance is for rounding: 0.4 - 0.3 is a little over 0.1.
        return f'abs("{name}" - "previous_{name}") > {self.max_change * (1 + 1e-9)!r}'

    @property
    def forbidden(self) -> str:
        """The same, for a reader."""
        return self.forbid or f"{self.action} changes by more than {self.max_change:.10g}"


class GuardConfig(Section):
    """How support is told, and how often a policy may leave it. docs/safety.md has each key."""

    kind: Literal["density", "neighbours", "polynomial", "none"] = "density"
    false_alarms: float = Field(default=0.002, gt=0, lt=0.5)
    chance: FiniteFloat | None = Field(default=None, ge=0)
    bandwidth: FiniteFloat | None = Field(default=None, gt=0)
    neighbours: int = Field(default=5, ge=1)
    degree: int = Field(default=2, ge=1, le=6)

    @model_validator(mode="before")
    @classmethod
    def _switch(cls, value: object) -> object:
        if not isinstance(value, bool | dict | cls):
            raise ValueError("write false, or keys such as {kind: neighbours}")
        return {"kind": "density" if value else "none"} if isinstance(value, bool) else value
