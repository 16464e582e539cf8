"""Each guide is run as written, with every stage cut short. Its report is opened in a browser."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from playwright.sync_api import sync_playwright
from toys import icu_table

from worldmodel.pipeline import fitting
from worldmodel.pipeline.cli import main

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.S)
MEASURE = """() => ({
    overflow: document.documentElement.scrollWidth - innerWidth,
    verdict: document.querySelector("h1").getBoundingClientRect().bottom,
    images: [...document.images].map(image => image.naturalWidth > 0 && image.alt !== ""),
})"""


@pytest.fixture
def follow(tmp_path, monkeypatch, hasty):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(fitting.TRAINER, "max_steps", 4)

    def follow(guide):
        for kind, text in BLOCK.findall((DOCS / "guides" / guide).read_text()):
            if named := re.match(r"# (\w+\.\w+)\n", text):
                Path(named[1]).write_text(text)
            elif kind == "python":
                exec(text, {})
            else:
                for words in map(shlex.split, text.splitlines()):
                    assert main(words[words.index("worldmodel") + 1 :]) == 0, words

    return follow


def assert_readable(report):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("The guide ran, but chromium is not on the PATH")
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: requests.append(request.url.split(":")[0]))
        for width, height in [(1280, 800), (360, 640)]:
            page.set_viewport_size({"width": width, "height": height})
            page.goto(Path(report).resolve().as_uri())
            found = page.evaluate(MEASURE)
            assert found["overflow"] <= 0
            assert found["verdict"] < height / 2
            assert len(found["images"]) > 5
            assert all(found["images"])
        assert set(requests) <= {"file", "data"}
        text = page.inner_text("body")
    assert all(title in text for title in ("What the logs hold", "Importance weights", "Methods"))


@pytest.mark.slow
def test_the_icu_guide(follow):
    table = icu_table(60)
    table.with_columns(table["icustayid"] + 7_654_000).write_csv("stays.csv")
    follow("icu.md")
    assert len(Path("advice.csv").read_text().splitlines()) == len(table) + 1
    assert Path("course.png").exists()
    page = re.sub(r"base64,[^\"]*", "", Path("runs/stays/report.html").read_text())
    assert "Both actions by SOFA" in page
    assert "7654" not in page
    assert_readable("runs/stays/report.html")


def test_the_plant_guide_and_the_onnx_example(follow):
    follow("plant.md")
    example = BLOCK.findall((DOCS / "deploying.md").read_text())[-1][1]
    exec(example, names := {"np": np, "onnxruntime": onnxruntime})
    assert 20 <= names["action"][0, 0] <= 40
    assert_readable("runs/plant/report.html")


@pytest.mark.usefixtures("undrawn")
def test_the_guide_to_extending(follow):
    follow("extending.md")
    resolved = Path("runs/mine/config.yaml").read_text()
    assert all(text in resolved for text in ("sparsity: 0.001", "mine.FlatValues"))


@pytest.mark.usefixtures("undrawn")
@pytest.mark.slow
def test_the_guide_to_the_report(follow, capsys):
    follow("report.md")
    assert capsys.readouterr().out.endswith(" 1000\n")
    page = Path("runs/small/report.html").read_text()
    sections = re.findall(r"^\| (\w[^|,]*)[^|]*\|", (DOCS / "guides/report.md").read_text(), re.M)
    assert [title for title in sections[2:] if f"<h2>{title.strip()}" not in page] == []
