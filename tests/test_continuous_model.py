"""The memory, the linear algebra, and what is said of each action's effect."""

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plants import TANK, TANK_DEAD_TIME, TANK_GAIN, fitted, tank_table
from toys import messy_logs

from worldmodel import InputError
from worldmodel.continuous.effects import REASONS
from worldmodel.continuous.forecasts import Arx, forecast, free_error
from worldmodel.continuous.linear import Sums, solve, sparse
from worldmodel.continuous.memory import Bank, Memory, Reach
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.refining import _blend
from worldmodel.continuous.responses import dead_time
from worldmodel.logs.config import DataConfig
from worldmodel.logs.reading import read_logs
from worldmodel.logs.summary import cohort
from worldmodel.processes import make, plant, ventilator
from worldmodel.tuples import take


def test_a_bank_holds_lags_and_averages():
    values, step = torch.tensor([[1.0], [3], [7], [5]]), torch.tensor([0, 1, 2, 0])
    half_life = 1 / np.log(2)
    expected = torch.tensor([[1, 1, 1], [3, 1, 2], [7, 3, 4.5], [5, 5, 5]])
    torch.testing.assert_close(Bank(2, [half_life]).run(values, step)[:, 0], expected)
    changes = Bank(2, [half_life], changes=True).run(values, step)[2, 0]
    torch.testing.assert_close(changes, torch.tensor([7, 4, 2.5]))


@given(st.integers(0, 99), st.integers(1, 4), st.integers(1, 6))
def test_stepping_equals_the_whole_pass(seed, lags, input_lags):
    logs = messy_logs(8, seed, actions={"a": "categorical", "dose": {"low": 0, "high": 1}})
    memory = Memory(logs.schema, Reach(lags=lags, input_lags=input_lags, spans=[3], longest=9))
    episodes, history = logs.episodes.select(torch.tensor([1])), memory.initial(1)
    whole = memory.features(memory(logs.episodes))[logs.episodes.episode == 1]
    controls = memory.control(episodes.levers[:, 0], episodes.previous_action)
    for row in range(episodes.n_rows):
        history = memory.observe(history, controls[[row]], episodes.obs[[row]])
        torch.testing.assert_close(memory.features(history)[0], whole[row], atol=1e-5, rtol=0)


def test_regression_equals_least_squares_and_prunes():
    x = torch.randn(500, 6)
    y = torch.stack([2 * x[:, 0] + 1, -x[:, 1]], 1) + 0.1 * torch.randn(500, 2)
    y[::3, 1] = torch.nan
    sums, design = Sums.of(x, y), torch.nn.functional.pad(x, (0, 1), value=1.0).double()
    for i, known in enumerate(y.isfinite().T):
        exact = torch.linalg.lstsq(design[known], y[known, i, None].double()).solution[:, 0]
        torch.testing.assert_close(solve(sums).mean[i], exact, atol=1e-5, rtol=0)
    assert solve(sums).noise.sqrt().tolist() == pytest.approx([0.1, 0.1], rel=0.1)
    assert solve(sums).deviations(4000)[:, 0, 0].std() == pytest.approx(0.1 / 500**0.5, rel=0.15)
    assert sparse(sums).mean[:, 2:6].norm() < solve(sums).mean[:, 2:6].norm() * 0.8


@pytest.mark.parametrize(("delay", "lag"), [(0, 5), (7, 20), (12, 3)])
def test_dead_time_of_a_first_order_lag(delay, lag):
    curve = 1 - (-(torch.arange(1, 200) - delay).clamp(min=0) / lag).exp()
    assert dead_time(-curve[None]).item() == pytest.approx(delay, abs=0.2)


def test_a_series_is_cut_at_gaps_and_split_by_time():
    table = tank_table(1000).with_columns(
        t=pl.col("t") + 50 * (pl.col("t") >= 300) + 0.1 * (pl.col("t") % 2),
        valve=pl.when(pl.col("t") != 600).then("valve"),
    )
    logs = read_logs(DataConfig(**TANK), 0, table.sample(fraction=1, shuffle=True, seed=1))
    assert logs.episodes.offsets.tolist() == [0, 300, 601, 1000]
    spans = [logs.rows(name).nonzero()[[0, -1], 0].tolist() for name in logs.splits._fields]
    assert spans == [[0, 699], [710, 799], [810, 999]]
    assert logs.schema.features[0].mean == pytest.approx(table["level"][:700].mean())
    assert cohort(logs)["  in the margins between those"] == 20
    memory = Memory(logs.schema, Reach(lags=1, input_lags=1, spans=[], longest=9))
    train = Recording.of(memory, logs.episodes, logs.rows("train"), True)
    assert train.left[[0, 300, 601]].tolist() == [299, 300, 98]
    with pytest.raises(InputError, match="in the column's units"):
        read_logs(DataConfig(**TANK | {"actions": {"valve": {"low": 50, "high": 99}}}), 0, table)


def test_gain_and_dead_time_are_found_under_feedback():
    stage, logs = fitted(tank_table(dither=0.4, drift=0.01), TANK)
    effect = stage.effects["valve"]
    gain, delay = effect.responses["level"].gain, effect.responses["level"].dead_time
    assert 0 < gain.low < TANK_GAIN < gain.high
    assert gain.value == pytest.approx(TANK_GAIN, rel=0.2)
    assert delay.low < TANK_DEAD_TIME < delay.high < delay.low + 2
    # Exogenous columns are replayed, whatever the action.
    model, train, rows = stage.model, stage.train_logs, torch.full((4,), 50)
    step = model.imagine(
        take(train.history, rows), torch.randn(4, 1), take(train.history, rows + 1)
    )
    inflow = logs.schema.features[1].decode(step.history.latest[:, 1].numpy())
    assert inflow == pytest.approx(logs.columns["inflow"][51], abs=1e-5)


@pytest.mark.parametrize("sensor", [0.0, 0.05])
@pytest.mark.parametrize("dither", [0.0, 0.002, 0.01, 0.04])
def test_little_excitation_never_gives_the_wrong_sign(dither, sensor):
    for seed in range(2):
        table = tank_table(2000, seed, dither, drift=0.04, sensor=sensor, feedback=0.5)
        # This is the trap: the plain correlation says that opening the valve lowers the level.
        assert np.corrcoef(table["valve"][:-4], table["level"][4:])[0, 1] < -0.5
        effect = fitted(table, TANK)[0].effects["valve"]
        assert dither > 0 or not effect.learnable
        assert effect.learnable or not effect.responses
        for response in effect.responses.values():
            assert response.gain is None or response.gain.value > 0
            assert response.high[-1] > 0


def test_a_setpoint_excites_and_a_still_action_is_named():
    rng, (level, valve) = np.random.default_rng(0), np.zeros((2, 2001))
    wanted = np.repeat(rng.normal(size=41), 50)[:2001]
    for t in range(2000):
        valve[t] = wanted[t] - level[t]
        level[t + 1] = 0.8 * level[t] + 0.4 * valve[t] + 0.05 * rng.normal()
    table = pl.DataFrame({"t": range(2001), "level": level, "valve": valve, "sp": wanted})[:-1]
    actions = {name: {"low": -9, "high": 9} for name in ("valve", "fan")}
    keys, table = TANK | {"actions": actions}, table.with_columns(fan=1.0)
    seen = fitted(table, keys | {"exogenous": ["sp"]})[0].effects
    assert [e.reason for e in seen.values()] == [REASONS["feedback"], REASONS["fixed"]]
    known = fitted(table, keys | {"exogenous": [], "setpoints": {"sp": "level"}})[0].effects
    assert known["valve"].responses["level"].gain.value == pytest.approx(2, rel=0.1)


def test_a_whole_blend_is_the_arx_model():
    stage, _ = fitted(tank_table(1000), TANK, updates=20)
    model, validation = stage.model, stage.validation_logs
    _blend(model, arx := Arx(model, stage.train_logs, 1, 2), 1.0)
    errors = (free_error(model, validation, own) for own in (None, arx))
    torch.testing.assert_close(*errors, rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", ["energy_balance_data.txt", "mimo_data.txt"])
def test_the_real_heater(shared, name):
    cells = np.loadtxt(shared / "data" / "tclab" / name, delimiter=",", skiprows=1)[:, :5]
    keys = {"time": "t", "timing": "observe_then_act", "observations": ["T1", "T2"], "reward": "T1"}
    keys["actions"] = {name: {"low": 0, "high": 100} for name in ("Q1", "Q2")}
    stage, logs = fitted(pl.DataFrame(cells, ["t", "Q1", "Q2", "T1", "T2"]), keys, updates=100)
    test = Recording.of(stage.model.memory, logs.episodes, logs.rows("test"), True)
    found = forecast(stage.model, stage.train_logs, stage.validation_logs, test).overall()
    assert found["model"] < min(found["linear"], found["persistence"])
    assert stage.effects["Q1"].responses["T1"].gain.low > 0
    responses = [r for effect in stage.effects.values() for r in effect.responses.values()]
    assert all(r.gain is None or r.gain.value > 0 for r in responses)


@pytest.mark.parametrize(
    ("lung", "steps", "valve", "pressure", "best_pid"),
    [
        ("balloon", 20, 20.0, 29.461865, (5, 1, 2.04)),
        ("delay", 30, 50.0, 13.677026, (5, 0.3, 12.23)),
    ],
)
def test_the_lungs(lung, steps, valve, pressure, best_pid):
    played = ventilator.Breaths(lung, 1).play(lambda *_: torch.tensor([valve]).double())
    assert played["pressure"][0, steps].item() == pytest.approx(pressure, abs=1e-5)
    error = -ventilator.Breaths(lung, 6).play(ventilator.pid(*best_pid[:2]))["reward"].mean()
    assert error.item() == pytest.approx(best_pid[2], abs=0.005)
    assert not set(ventilator.LOGGED_SETTINGS) & set(ventilator.NEW_SETTINGS)


def test_the_reactor_has_dead_time_and_settles_where_its_balances_close():
    reactors = plant.Reactors(1, 0, 120, copies=2)
    reactors.feed[:] = 102
    heat = reactors.play(lambda *_: torch.tensor([30.0, 60.0]).double())["excess"].diff(dim=0)[0]
    assert (heat[: plant.DEAD_TIME] == 0).all()
    assert (heat[plant.DEAD_TIME :] > 0).all()
    _, _, reactor, jacket = reactors.state
    assert (4032 * 0.215 * (jacket - reactor)).tolist() == pytest.approx([6000, 12000], rel=1e-3)
    env = make("plant", 2)
    obs, _ = env.reset(seed=0)
    assert env.observation_space.contains(env.step(np.array([0.0, 100.0]))[0])
    assert set(obs) == {"product", "temperature", "feed_temperature"}
