from pathlib import Path

import pytest
import torch
from hypothesis import settings
from matplotlib.figure import Figure
from plants import TANK, tank_table
from torch.utils.tensorboard import SummaryWriter
from toys import CLINIC, clinic_table, hurry

import worldmodel
from worldmodel.pipeline import truth

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker trains each shared run, and runs all the tests that need it."""
    for item in items:
        for name in {"clinic_run", "tank_run", "fitted"}.intersection(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(name))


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
def hasty(monkeypatch):
    hurry(monkeypatch)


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


@pytest.fixture(scope="session")
def tank_run(tmp_path_factory):
    """The same for one series with a continuous action."""
    epochs = {"model": 2, "controller": 8, "finetune": 1}
    config = {stage: {"trainer": {"max_epochs": n}} for stage, n in epochs.items()}
    rules = {
        "slow": {"action": "valve", "max_change": 0.4},
        "full": {"forbid": "level > 2 and valve > 1"},
    }
    out = tmp_path_factory.mktemp("tank") / "run"
    return worldmodel.run(config | {"data": TANK, "rules": rules}, tank_table(), out=out)
