import math
import sqlite3

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from worldmodel import InputError
from worldmodel.logs.expressions import Categories, Expression

NAN = math.nan
COLUMNS = {
    "x": torch.tensor([1.0, -2.0, NAN], dtype=torch.float64),
    "mean BP": torch.tensor([60.0, 70.0, 80.0], dtype=torch.float64),
    "mode": Categories(torch.tensor([0.0, 1.0, NAN], dtype=torch.float64), ["Auto", "manual"]),
    "next_mode": Categories(torch.tensor([0.0, 0.0, 0.0], dtype=torch.float64), ["manual"]),
}


def value(text, columns=COLUMNS):
    return Expression.parse(text, "data.reward")(columns)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + 2 * x / 4", [1.5, 0, NAN]),
        ('0.1 * ("mean BP" >= 65)', [0, 0.1, 0.1]),
        ("x > 0", [1, 0, NAN]),
        ("not x > 0", [0, 1, NAN]),
        ('x > 0 and "mean BP" < 75', [1, 0, 0]),
        ('x > 0 or "mean BP" > 75', [1, 0, 1]),
        ("case when x > 0 then 5 when x < -1 then 6 else 7 end", [5, 6, NAN]),
        ('case when "mean BP" > 75 then 1 else x end', [1, -2, 1]),
        ("case mode when 'auto' then 2 else 3 end", [2, 3, NAN]),
        ("least(x, 0, 9) + GREATEST(x, 0)", [1, -2, NAN]),
        ("ln(exp(abs(x))) + tanh(0)", [1, 2, NAN]),
        ("mode <> 'AUTO'", [0, 1, NAN]),
        ("mode = next_mode", [0, 1, NAN]),
        ("(x = true) + (x = 'yes')", [2, 0, NAN]),
    ],
)
def test_values(text, expected):
    assert value(text).tolist() == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os')", "not allowed"),
        ("select 1", "not allowed"),
        ("x; x", "not a column"),
        ("x +", "not a column"),
        ("", "not a column"),
        ("sum(x)", "not allowed"),
        ("log(x)", "not allowed"),
        ("x ^ 2", "not allowed"),
        ("x y", "not allowed"),
        ("1 --x", "comment"),
        ("0 < x < 2", "chained"),
        ("user.index", "double quotes"),
        ("case when x > 0 then 1 end", "no else"),
        ("mode + 1", "text where a number"),
        ("mode = 'atuo'", "auto, manual"),
        ("mode < 'auto'", "no order"),
        ("(" * 1500 + "x" + ")" * 1500, "not a column"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(text, message):
    with pytest.raises(InputError, match=message):
        value(text)


def test_gradients_flow():
    x = torch.tensor([3.0], dtype=torch.float64, requires_grad=True)
    value("case when x > 0 then x * x else 0 end", {"x": x}).backward()
    assert x.grad == 6


def _compound(parts):
    forms = ["({} + {})", "{} - {}", "{} * {}", "- ({}) + {}", "({} < ({} + 0))", "(({}) and ({}))",
             "(({}) or not ({}))", "abs({}) - {}", "case when {} then {} else 2.5 end"]  # fmt: skip
    return st.builds(str.format, st.sampled_from(forms), parts, parts.map("({})".format))


@given(st.recursive(st.sampled_from(["a", "b", "0.0", "1.5"]), _compound, max_leaves=8), st.data())
def test_agrees_with_sqlite_and_terms_add_up(text, data):
    a, b = (data.draw(st.sampled_from([-2.0, 0.0, 0.5, 3.0])) for _ in range(2))
    query = f"select {text} from (select ? as a, ? as b)"
    (expected,) = sqlite3.connect(":memory:").execute(query, (a, b)).fetchone()
    columns = {"a": torch.tensor(a).double(), "b": torch.tensor(b).double()}
    expression = Expression.parse(text, "")
    assert expression(columns).item() == pytest.approx(expected)
    assert sum(term(columns) for term in expression.terms()).item() == pytest.approx(expected)
