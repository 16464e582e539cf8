"""Long tables become steps, and no step knows the future."""

from datetime import datetime, timedelta

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from worldmodel import InputError
from worldmodel.logs.config import DataConfig
from worldmodel.logs.reading import read_logs, table_of
from worldmodel.logs.summary import cohort

EVENTS = {"step": "2h", "code": "code", "value": "value", "rates": ["drip"], "amounts": ["bolus"]}
KEYS = {
    "episode": "stay",
    "time": "time",
    "observations": ["bp"],
    "actions": {"drip": {"edges": [0]}, "bolus": {"edges": [0]}},
    "reward": "next_bp",
    "events": EVENTS,
}


def events(rows, stay="a"):
    start = datetime(2130, 1, 1, 7, 13)
    stamped = [(stay, None if h is None else start + timedelta(hours=h), c, v) for h, c, v in rows]
    kinds = {"stay": pl.String, "time": pl.Datetime, "code": pl.String, "value": pl.Float64}
    return pl.DataFrame(stamped, kinds, orient="row")


def steps(frame, *names, **keys):
    table = table_of(DataConfig(**KEYS | keys), frame, [])
    return [table.numbers(name).to_list() for name in names]


def test_readings_are_the_last_known_rates_hold_and_amounts_add():
    rows = [(0, "bp", 60), (1, "bp", 62), (2, "bp", 64), (2.5, "bp", 70), (6.5, "bp", 80)]
    rows += [
        (1, "drip", 0.4),
        (4.5, "drip", 0),
        (0, "bolus", 100),
        (2, "bolus", 250),
        (3, "bolus", 250),
    ]
    rows += [(None, "age", 71), (900, "DEATH", None), (1, "unused", 5)]
    frame = pl.concat([events(rows), events([(0, "bp", 90), (0, "age", 30)], "b")])
    keys = {"context": ["age"], "outcome": "-DEATH"}
    assert steps(frame.reverse(), "bp", "drip", "bolus", "age", **keys) == [
        [60, 64, 70, 70, 80, 90, 90],
        [None, 0.2, 0.4, 0.1, 0, None, 0],
        [None, 100, 500, 0, 0, None, 0],
        [71] * 5 + [30] * 2,
    ]
    logs = read_logs(DataConfig(**KEYS | keys), 0, frame)
    assert logs.episodes.reward.tolist() == [[64, 0], [70, 0], [70, 0], [80, -1], [90, 0]]
    assert cohort(logs)["  of codes that are not used"] == 1


ROWS = st.tuples(
    st.integers(1, 40).map(lambda i: i / 4),
    st.sampled_from(["bp", "drip", "bolus"]),
    st.integers(0, 9),
)


@given(st.lists(ROWS), st.lists(ROWS), st.integers(0, 4))
def test_later_events_change_no_earlier_step(rows, others, step):
    rows = [(0, "bp", 1), (0, "drip", 0), (0, "bolus", 0), (10, "bp", 1), *rows]
    later = [row for row in others if row[0] > 2 * step]
    one, other = (steps(events(own), "bp", "drip", "bolus") for own in (rows, later + rows))
    assert [column[: step + 1] for column in one] == [column[: step + 1] for column in other]
    assert sum(one[2][1:]) == sum(value for _, code, value in rows if code == "bolus")


def test_one_new_patient_need_not_have_every_code():
    config = DataConfig(**KEYS | {"observations": ["bp", "lactate"]})
    table = table_of(config, events([(0, "bp", 60), (3, "bp", 70)]))
    found = [table.numbers(name).to_list() for name in ("bp", "lactate", "drip", "bolus")]
    assert found == [[60, 60, 70], [None] * 3, [None, 0, 0], [None, 0, 0]]


def test_a_historian_export(tmp_path):
    minutes = [*range(6), *range(3000, 3003)]
    lines = [
        f"{tag};{datetime(2024, 5, 20) + timedelta(minutes=m):%d.%m.%Y %H:%M};{value};{quality}"
        for m in minutes
        for tag, value, quality in [
            ("TI-1", "Bad Input" if m == 2 else f"{m},5", "Bad" if m == 4 else "Good"),
            ("FC-2", m % 2, "Good"),
        ]
    ]
    (tmp_path / "h.csv").write_text("\n".join(["Tag;Timestamp;Value;Quality", *lines]))
    keys = {
        "path": str(tmp_path / "h.csv"),
        "episode": None,
        "time": "Timestamp",
        "observations": ["TI-1"],
        "actions": {"FC-2": {"low": 0, "high": 1}},
        "reward": '"next_TI-1"',
        "events": {"step": "1min", "code": "Tag", "value": "Value", "quality": "Quality"},
    }
    seen, valve = steps(None, "TI-1", "FC-2", **keys)
    assert seen[:7] == [0.5, 1.5, None, 3.5, None, 5.5, 3000.5]
    assert valve[:6] == [None, 0, 1, 0, 1, 0]
    counts = cohort(read_logs(DataConfig(**KEYS | keys)))
    assert (counts["Unbroken stretches"], counts["Steps left out, in gaps"]) == (2, 2994)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"events": EVENTS | {"rates": []}}, "whether 'drip' is one of the rates"),
        ({"events": EVENTS | {"step": 2}}, "with a unit"),
        ({"events": EVENTS | {"step": "1ms"}}, "the limit is 20,000,000"),
        ({"observations": ["map"]}, "The codes are: bolus, bp, drip"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(InputError, match=message):
        steps(events([(0, "bp", 1), (0, "drip", 1), (9, "bolus", 1)]), **change)
