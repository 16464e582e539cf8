"""Row-wise SQL expressions, parsed by sqlglot and evaluated in torch.

NaN is a missing value, and whatever depends on one is missing too. That includes a `case` whose
condition is unknown: SQL would take the `else`, and so pay for not measuring.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import NamedTuple

import sqlglot
import torch
from sqlglot import exp
from torch import Tensor

from worldmodel.errors import InputError
from worldmodel.logs.cells import TRUTH

LONGEST = 4000
SOFTNESS = 0.2
"""A comparison has the gradient of a sigmoid, this share as wide as the spread of its sides."""
ALLOWED = "+ - * /, comparisons, and, or, not, case, abs, tanh, exp, ln, least and greatest"


class Categories(NamedTuple):
    """A text column: the position of each cell among `names`, or NaN."""

    codes: Tensor
    names: list[str]


Columns = Mapping[str, Tensor | Categories]


def _constant(value: float) -> Tensor:
    """Filled where it is needed, since a copy from the host would stall a device."""
    return torch.full((), value, dtype=torch.float64)


def _unless_missing(result: Tensor, *inputs: Tensor) -> Tensor:
    missing = reduce(torch.logical_or, [x.isnan() for x in inputs])
    return torch.where(missing, torch.nan, result.to(inputs[0].dtype))


def _sloped(value: Tensor, smooth: Tensor) -> Tensor:
    """A step has no gradient, so a controller is given that of a smooth form of it."""
    return value + (smooth - smooth.detach()) if smooth.requires_grad else value


def _not(a: Tensor) -> Tensor:
    return _sloped(_unless_missing(a == 0, a), -a)


def _and(a: Tensor, b: Tensor) -> Tensor:
    both = torch.where((a == 0) | (b == 0), 0.0, _unless_missing(torch.ones(()), a, b))
    return _sloped(both, a * b)


UNARY: dict[type, Callable[[Tensor], Tensor]] = {
    exp.Paren: lambda a: a,
    exp.Neg: torch.neg,
    exp.Not: _not,
    exp.Abs: torch.abs,
    exp.Tanh: torch.tanh,
    exp.Exp: torch.exp,
    exp.Ln: torch.log,
}
BINARY: dict[type, Callable[[Tensor, Tensor], Tensor]] = {
    exp.Add: torch.add,
    exp.Sub: torch.sub,
    exp.Mul: torch.mul,
    exp.Div: torch.div,
    exp.And: _and,
    exp.Or: lambda a, b: _not(_and(_not(a), _not(b))),
    exp.Least: torch.minimum,
    exp.Greatest: torch.maximum,
}
COMPARISONS: dict[type, Callable[[Tensor, Tensor], Tensor]] = {
    exp.EQ: torch.eq,
    exp.NEQ: torch.ne,
    exp.LT: torch.lt,
    exp.LTE: torch.le,
    exp.GT: torch.gt,
    exp.GTE: torch.ge,
}
LEAVES = (exp.Column, exp.Identifier, exp.Literal, exp.Boolean)


class Expression:
    """A checked expression. `label` says where it came from, for messages."""

    def __init__(self, tree: exp.Expr, label: str) -> None:
        self.tree, self.label = tree, label

    @classmethod
    def parse(cls, text: str, label: str) -> "Expression":
        if len(text) > LONGEST:
            raise InputError(f"{label}: an expression may have at most {LONGEST} characters.")
        try:
            (tree,) = sqlglot.parse(text)
        except (sqlglot.errors.SqlglotError, ValueError, RecursionError):
            tree = None
        if tree is None:
            raise InputError(f"{label}: {text!r} is not a column, nor an expression of {ALLOWED}.")
        for node in tree.walk():
            if problem := _problem(node):
                raise InputError(f"{label}: in {text!r}, {problem}")
        return cls(tree, label)

    @classmethod
    def column(cls, name: str, label: str) -> "Expression":
        return cls(exp.column(name, quoted=True), label)

    def __str__(self) -> str:
        return self.tree.sql()

    @property
    def names(self) -> list[str]:
        return sorted({column.name for column in self.tree.find_all(exp.Column)})

    @property
    def equated(self) -> set[str]:
        """The names that it tests for equality."""
        tests = [
            *self.tree.find_all(exp.EQ, exp.NEQ),
            *(case.this for case in self.tree.find_all(exp.Case) if case.this),
        ]
        return {column.name for test in tests for column in test.find_all(exp.Column)}

    def terms(self) -> list["Expression"]:
        """The parts that add up to it, so that a missing value masks only its own."""
        found, waiting = [], [(self.tree, False)]
        while waiting:
            node, negated = waiting.pop()
            if isinstance(node, exp.Add | exp.Sub):
                waiting.append((node.expression, negated != isinstance(node, exp.Sub)))
                waiting.append((node.this, negated))
            elif isinstance(node, exp.Paren | exp.Neg):
                waiting.append((node.this, negated != isinstance(node, exp.Neg)))
            else:
                found.append(exp.Neg(this=exp.paren(node)) if negated else node)
        return [Expression(node, self.label) for node in found]

    def __call__(self, columns: Columns) -> Tensor:
        """Its value for columns of one shape. It is differentiable in them."""
        try:
            return self._number(self.tree, columns)
        except RecursionError:
            raise InputError(f"{self.label}: the expression is nested too deeply.") from None

    def _number(self, node: exp.Expr, columns: Columns) -> Tensor:
        kind = type(node)
        if kind in UNARY:
            return UNARY[kind](self._number(node.this, columns))
        if kind in BINARY:
            return reduce(BINARY[kind], [self._number(n, columns) for n in node.iter_expressions()])
        if kind in COMPARISONS:
            return self._compare(kind, node.this, node.expression, columns)
        if isinstance(node, exp.Case):
            return self._case(node, columns)
        if isinstance(node, exp.Boolean) or node.is_number:
            return _constant(float(node.this))
        if isinstance(node, exp.Column) and isinstance(value := columns[node.name], Tensor):
            return value
        if node.is_string and node.name.lower() in TRUTH:
            return _constant(TRUTH[node.name.lower()])
        raise InputError(
            f"{self.label}: {node.sql()} is text where a number is needed. "
            "Text can only be compared with text, as in mode = 'auto'."
        )

    def _case(self, node: exp.Case, columns: Columns) -> Tensor:
        result = self._number(node.args["default"], columns)
        for branch in reversed(node.args["ifs"]):
            if node.this is None:
                holds = self._number(branch.this, columns)
            else:
                holds = self._compare(exp.EQ, node.this, branch.this, columns)
            then = self._number(branch.args["true"], columns)
            chosen = torch.where(holds != 0, then, result)
            chosen = _sloped(chosen, holds * (then - result).detach().nan_to_num(0, 0, 0))
            result = torch.where(holds.isnan(), torch.nan, chosen)
        return result

    def _compare(self, kind: type, left: exp.Expr, right: exp.Expr, columns: Columns) -> Tensor:
        sides = [left.unnest(), right.unnest()]
        held = [columns[side.name] if isinstance(side, exp.Column) else None for side in sides]
        names = sorted({n.lower() for c in held if isinstance(c, Categories) for n in c.names})
        if not names:
            a, b = (self._number(side, columns) for side in sides)
        elif kind in (exp.EQ, exp.NEQ):
            a, b = (self._code(side, c, names) for side, c in zip(sides, held, strict=True))
        else:
            raise InputError(f"{self.label}: categories have no order. Compare them with = or <>.")
        holds = _unless_missing(COMPARISONS[kind](a, b), a, b)
        if kind in (exp.EQ, exp.NEQ) or not (a.requires_grad or b.requires_grad):
            return holds
        margin = a - b if kind in (exp.GT, exp.GTE) else b - a
        width = SOFTNESS * margin.detach().std(correction=0) + 1e-9
        return _sloped(holds, (margin / width).sigmoid())

    def _code(self, node: exp.Expr, held: Tensor | Categories | None, names: list[str]) -> Tensor:
        """One side of a comparison of text, as positions among the names of both sides."""
        if isinstance(held, Categories):
            own = [names.index(name.lower()) for name in held.names]
            position = torch.tensor(own, device="cpu").to(held.codes.device, non_blocking=True)
            return _unless_missing(position[held.codes.nan_to_num().long()], held.codes)
        if isinstance(node, exp.Literal) and node.name.strip().lower() in names:
            return _constant(names.index(node.name.strip().lower()))
        raise InputError(
            f"{self.label}: {node.sql()} is not a value of the column that it is compared with. "
            f"Its values are: {', '.join(names[:20])}. Write them in single quotes."
        )


def _problem(node: exp.Expr) -> str | None:
    kind = type(node)
    if node.comments:
        return "-- or /* starts a comment. Remove it, or write - -."
    if isinstance(node, exp.Column) and node.table:
        return f'{node.sql()} needs double quotes: "{node.sql()}".'
    if kind in COMPARISONS and any(type(side) in COMPARISONS for side in node.iter_expressions()):
        return "comparisons are chained. Write a < b and b < c."
    if isinstance(node, exp.Case):
        return (
            None if node.args.get("default") else "the case has no else. Add one, such as else 0."
        )
    if kind is exp.If and isinstance(node.parent, exp.Case) and node.arg_key == "ifs":
        return None
    if kind in UNARY or kind in BINARY or kind in COMPARISONS or kind in LEAVES:
        return None
    return f"{node.sql()[:60]} is not allowed. Use {ALLOWED}."
