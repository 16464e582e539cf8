"""A file as people save it reads the same as a clean one, or gets a message."""

import bz2
import gzip
import lzma
import re
import zipfile
from datetime import datetime

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from toys import BASIC

from worldmodel import InputError
from worldmodel.logs.config import DataConfig
from worldmodel.logs.files import read_table
from worldmodel.logs.reading import read_logs
from worldmodel.logs.summary import summarise

CLEAN = """id,t,x,unit,a,r,done
p1,2024-01-31 22:00:00,1.5,Réa,0.08,0.25,false
p1,2024-02-01 02:00:00,,Ward,0,1,true
p2,2024-03-02 00:00:00,1200.5,Ward,0.5,-1,false
p2,2024-03-13 13:30:00,-3,Ward,0,,false
"""
KEYS = BASIC | {
    "observations": ["x", "unit"],
    "actions": {"a": {"edges": [0, 0.08]}},
    "terminated": "done",
}
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
DATE = r"(\d{4})-(\d\d)-(\d\d)"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS,
    "thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "thousands with decimal commas": SEMICOLONS.replace("1200", "1.200"),
    "windows lines": CLEAN.replace("\n", "\r\n"),
    "mac lines": CLEAN.replace("\n", "\r"),
    "title": "Stays, exported today\n\n" + CLEAN,
    "header case": HEADER.upper().replace(",", " , ") + "".join(ROWS),
    "spaces": CLEAN.replace(",", ", "),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "empty rows": HEADER + "\n,,,,,,\n".join(ROWS) + "\n \n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "unsorted": HEADER + "".join(reversed(ROWS)),
    "missing words": CLEAN.replace(",,W", ",NA,W").replace(",,f", ",#N/A,f"),
    "truth words": CLEAN.replace("true", "Yes").replace("false", "NO"),
    "category case": CLEAN.replace("Ward", "WARD", 1),
    "day first": re.sub(DATE, r"\3.\2.\1", CLEAN),
    "month first": re.sub(DATE, r"\2/\3/\1", CLEAN),
    "time zones": re.sub(r" (\d\d:\d\d:\d\d)", r"T\1+01:00", CLEAN),
    "no midnight": CLEAN.replace(" 00:00:00", ""),
    "header words": CLEAN.replace("unit", "U nit"),
    "separate accents": CLEAN.replace("é", "e\u0301"),
    "comments": "# Stays, by unit\n#\n" + HEADER + "# first, a gap\n".join(ROWS),
    "aligned by spaces": "# id t\n"
    + re.sub(r"\d{4}-[^,]*", r'"\g<0>"', CLEAN).replace(",,", ",NA,").replace(",", "   "),
    "status words": CLEAN.replace(",,W", ",Bad Input,W"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
}


def load(path, content=None, **keys):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_logs(DataConfig(**KEYS | keys, path=str(path)))


@pytest.fixture
def clean(tmp_path):
    return load(tmp_path / "clean.csv", CLEAN)


def test_the_clean_file(clean):
    assert clean.columns["x"].to_list() == [1.5, None, 1200.5, -3]
    assert clean.schema.features[1].categories == ["Réa", "Ward"]
    assert clean.episodes.action.tolist() == [1, 0, 2, 0]
    assert clean.episodes.terminated.tolist() == [True, False]


@pytest.mark.parametrize("name", VARIANTS)
def test_spellings(tmp_path, clean, name):
    logs = load(tmp_path / "variant[1].csv", VARIANTS[name])
    assert summarise(logs) == summarise(clean)
    assert logs.digest() == clean.digest()


@pytest.mark.parametrize("word", ["\u22125 kg", "\u226565", "°C", "é", "漢字"])
def test_valid_utf_8_is_never_taken_for_another_encoding(tmp_path, word):
    rows = "".join(
        f"p{i},0,88.8,{unit},0,0.25,true\n" for i, unit in enumerate([word, "Ward"] * 50)
    )
    logs = load(tmp_path / "logs.csv", "id,t,x,unit,a,r,done\n" + rows)
    assert set(logs.schema.features[1].categories) == {word, "Ward"}


def test_other_containers(tmp_path, clean):
    frame = pl.read_csv(tmp_path / "clean.csv", try_parse_dates=True)
    frame.with_columns(pl.col("a").cast(pl.Float32)).write_parquet(tmp_path / "logs.parquet")
    (tmp_path / "part1.csv").write_text(HEADER + "".join(ROWS[:1]), encoding="utf-8")
    (tmp_path / "part2.csv").write_text(HEADER + "".join(ROWS[1:]), encoding="utf-8")
    (tmp_path / "each").mkdir()
    for (name,), part in frame.group_by("id"):
        part.drop("id").write_csv(tmp_path / "each" / f"{name}.csv")
    with xlsxwriter.Workbook(tmp_path / "logs.xlsx") as book:
        book.add_worksheet("Notes").write_column(0, 0, ["About", "these stays"])
        book.add_worksheet("Stays").write(0, 0, "Exported today")
        frame.write_excel(book, "Stays", position="A3")
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        archive.writestr("logs.csv", CLEAN)
    others = [
        load(tmp_path / "each", episode="file"),
        load(tmp_path / "logs.xlsx"),
        load(tmp_path / "logs.zip"),
        load(tmp_path / "logs.csv.bz2", bz2.compress(CLEAN.encode())),
        load(tmp_path / "logs.csv.xz", lzma.compress(CLEAN.encode())),
        load(tmp_path / "coded.csv", CLEAN.replace(",,", ",-999.0,"), missing=["-999"]),
        load(tmp_path / "logs.parquet"),
        load(tmp_path / "part*.csv"),
        load(tmp_path / "logs.csv.gz", gzip.compress(CLEAN.encode())),
        read_logs(DataConfig(**KEYS), frame=frame),
        read_logs(DataConfig(**KEYS), frame=pd.read_csv(tmp_path / "clean.csv")),
        read_logs(DataConfig(**KEYS), frame=pd.read_csv(tmp_path / "clean.csv").convert_dtypes()),
        read_logs(DataConfig(**KEYS), frame=pd.read_csv(tmp_path / "clean.csv", parse_dates=["t"])),
    ]
    assert [logs.digest() for logs in others] == [clean.digest()] * len(others)


def test_ids_stay_text(tmp_path):
    assert (
        len(load(tmp_path / "a.csv", CLEAN.replace("p1", "007").replace("p2", "7")).episodes) == 2
    )


AMBIGUOUS_DATES = HEADER + "p,01/02/2024,1,u,0,1,false\np,02/01/2024,2,u,1,1,false\n"
AMBIGUOUS_NUMBER = HEADER + 'p,1,"1,250",u,0,1,false\np,2,2,u,1,1,false\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (HEADER, "empty"),
        (b"\x00\x01\x02\xff" * 50, "not a text table"),
        ("Title\n\n" + CLEAN.replace("\np2", "\n\np2").replace(",-3", ",low"), "'x', row 9: 'low'"),
        (CLEAN.replace("1.5", "1,5"), "row 2: more cells"),
        (CLEAN.replace("done\n", "done,x\n"), "2 columns are named 'x'"),
        (CLEAN.replace("03-13", "13-13"), "column 't', row 5"),
        (AMBIGUOUS_DATES, "day first or month first"),
        (AMBIGUOUS_NUMBER, "row 2: '1,250' could be a decimal or thousands"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_refusals(tmp_path, content, message):
    with pytest.raises(InputError, match=f"bad.csv.*{message}"):
        load(tmp_path / "bad.csv", content)


def test_the_config_settles_what_is_ambiguous(tmp_path):
    path = tmp_path / "logs.csv"
    assert load(path, AMBIGUOUS_DATES, time_format="%d/%m/%Y").episodes.action.tolist() == [2, 0]
    assert load(path, AMBIGUOUS_NUMBER, decimal=",").columns["x"][0] == 1.25
    assert load(path, AMBIGUOUS_NUMBER, decimal=".").columns["x"][0] == 1250


@given(
    st.lists(st.lists(st.floats(-1e6, 1e6) | st.none(), min_size=2, max_size=2), min_size=1),
    st.sampled_from([",", ";", "\t", "|", " "]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "# made today\n", "Plant 3\n\n"]),
    st.booleans(),
)
def test_numbers_survive_any_spelling(
    tmp_path_factory, rows, separator, encoding, end, title, comma
):
    mark = "," if comma and separator in ";\t|" else "."
    cells = [["NA" if x is None else repr(x).replace(".", mark) for x in row] for row in rows]
    text = title + "\n".join(map(separator.join, [["Flow", "LEVEL"], *cells]))
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_bytes(text.replace("\n", end).encode(encoding))
    table = read_table(str(path), ["flow", "level"], mark)
    assert [table.numbers(name).to_list() for name in ("flow", "level")] == [
        *map(list, zip(*rows, strict=True))
    ]


ARRAYS = {
    "episode": "episode",
    "observations": ["obs_0", "obs_1"],
    "actions": {"action": "categorical"},
    "reward": "reward",
    "terminated": "terminated",
}


def test_minari_and_d4rl(tmp_path):
    seen, action = np.arange(14.0).reshape(7, 2), np.array([0, 1, 1, 0, 1])
    ended, cut, reward = np.arange(5) == 1, np.arange(5) == 4, np.arange(5.0)
    flat = {"observations": seen[[0, 1, 3, 4, 5]], "actions": action, "rewards": reward}
    flat |= {"terminals": ended, "timeouts": cut}
    np.savez(tmp_path / "flat.npz", **flat)
    (tmp_path / "set-v0" / "data").mkdir(parents=True)
    with h5py.File(tmp_path / "set-v0" / "data" / "main_data.hdf5", "w") as file:
        for i, (rows, steps) in enumerate([(slice(3), slice(2)), (slice(3, 7), slice(2, 5))]):
            arrays = {
                "actions": action,
                "rewards": reward,
                "terminations": ended,
                "truncations": cut,
            }
            file[f"episode_{i}/observations"] = seen[rows]
            for name, values in arrays.items():
                file[f"episode_{i}/{name}"] = values[steps]
    sources = [
        ("flat.npz", None, "observe_then_act"),
        ("", flat, "observe_then_act"),
        ("set-v0", None, "same_window"),
    ]
    for name, frame, timing in sources:
        logs = read_logs(DataConfig(**ARRAYS, path=str(tmp_path / name), timing=timing), 0, frame)
        assert logs.columns["obs_0"][logs.timeline.seen].to_list() == [0, 2, 6, 8, 10]
        assert logs.episodes.action.tolist() == action.tolist()
        assert logs.episodes.reward[:, 0].tolist() == reward.tolist()
        assert logs.episodes.terminated.tolist() == [True, False]
    assert logs.episodes.has_final.all()
    with pytest.raises(InputError, match="timing is same_window"):
        read_logs(DataConfig(**ARRAYS, path=str(tmp_path / name), timing="observe_then_act"))


@pytest.mark.parametrize(
    ("zone", "day"),
    [("Europe/Berlin", (10, 27)), ("Europe/Berlin", (3, 31)), ("America/Chicago", (11, 3))],
)
def test_daylight_saving(zone, day):
    utc = pl.datetime_range(
        datetime(2024, *day), datetime(2024, *day, 12), "20m", time_zone="UTC", eager=True
    )
    local = utc.dt.convert_time_zone(zone)
    table = pl.DataFrame({"x": np.arange(len(utc)) ** 0.5, "a": np.arange(len(utc)) % 3, "r": 1})

    def read(times, order=lambda table: table, **keys):
        config = DataConfig(**BASIC | {"episode": None} | keys)
        return read_logs(config, 0, order(table.with_columns(t=times)))

    clock, clean = local.dt.strftime("%Y-%m-%d %H:%M"), read(utc)
    others = [
        read(local.dt.strftime("%Y-%m-%dT%H:%M%:z"), pl.DataFrame.reverse),
        read(clock),
        read(clock, time_zone=zone),
        read(clock, lambda table: table.sort("t", maintain_order=True)),
    ]
    assert {(summarise(logs), logs.digest()) for logs in others} == {
        (summarise(clean), clean.digest())
    }
    assert "Repeated rows left out:                 3" in summarise(
        read(utc, lambda t: pl.concat([t, t[:3]]))
    )
    if clock.is_duplicated().any():
        with pytest.raises(InputError, match="clocks went back"):
            read(clock, pl.DataFrame.reverse)
