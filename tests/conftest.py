from pathlib import Path

import pytest
import torch
from hypothesis import settings
from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter
from toys import CLINIC, clinic_table

import worldmodel
from worldmodel.pipeline import truth

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker trains `clinic_run`, and runs all the tests that need it."""
    for item in items:
        if "clinic_run" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("clinic"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _fewer_true_episodes(monkeypatch):
    for name in ("sepsis", "icu-sepsis"):
        monkeypatch.setitem(truth.EPISODES, name, 1000)


@pytest.fixture
def undrawn(monkeypatch):
    """Figures are left blank, since drawing them is half of a small run's time."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    monkeypatch.setattr(SummaryWriter, "add_figure", lambda *_, **__: None)


@pytest.fixture
def shared():
    """Reference material that is not part of the project."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("../shared is absent")
    return folder


@pytest.fixture(scope="session")
def clinic_run(tmp_path_factory):
    """A finished run on a process whose optimum is known. Tests must not change it."""
    out = tmp_path_factory.mktemp("clinic") / "run"
    return worldmodel.run({"discount": 1.0, "data": CLINIC}, clinic_table(), out=out)
