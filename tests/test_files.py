"""A file as people save it reads the same as a clean one, or gets a message."""

import gzip
import re

import pandas as pd
import polars as pl
import pytest
from toys import BASIC

from worldmodel import InputError
from worldmodel.logs.config import DataConfig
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


def test_other_containers(tmp_path, clean):
    frame = pl.read_csv(tmp_path / "clean.csv", try_parse_dates=True)
    frame.with_columns(pl.col("a").cast(pl.Float32)).write_parquet(tmp_path / "logs.parquet")
    (tmp_path / "part1.csv").write_text(HEADER + "".join(ROWS[:1]), encoding="utf-8")
    (tmp_path / "part2.csv").write_text(HEADER + "".join(ROWS[1:]), encoding="utf-8")
    others = [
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
