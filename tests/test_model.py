import numpy as np
import pytest
import torch
from toys import messy_logs, random_model, read

from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.diagnostics import forecast
from worldmodel.logs.batches import shuffled
from worldmodel.networks import sample, take
from worldmodel.pipeline.fitting import Fitting
from worldmodel.simulator import Simulator


@pytest.mark.parametrize("timing", ["observe_then_act", "same_window"])
def test_stepping_matches_the_whole_sequence_pass(timing):
    logs = messy_logs(timing=timing, horizon=6)
    model, episodes = random_model(logs), logs.episodes
    whole, simulator = model.encoder(episodes), Simulator(model)
    for start, end in episodes.offsets.unfold(0, 2, 1)[:8]:
        state = simulator.initial(1)
        for row in torch.arange(start, end)[:, None]:
            state = simulator.observe(state, episodes.previous_action[row], episodes.obs[row])
            torch.testing.assert_close(state, take(whole, row), atol=1e-5, rtol=1e-4)


def test_gradients_reach_the_weights_and_the_first_action_through_a_rollout():
    logs = messy_logs()
    model = random_model(logs)
    state = take(model.encoder(logs.episodes), torch.arange(20))
    action = torch.eye(6)[torch.randint(6, (20,))].requires_grad_()
    state = Simulator(model).imagine(state, action).state
    Simulator(model).imagine(state, torch.zeros(20, dtype=torch.long)).reward.sum().backward()
    head = model.dynamics.observation
    for tensor in (action, head.own.weight, head.output.weight, model.encoder.core.weight_hh_l0):
        assert tensor.grad.isfinite().all()
        assert tensor.grad.abs().sum() > 0


def test_context_and_exogenous_columns_are_never_moved_by_the_model():
    logs = messy_logs()
    model, episodes, rows = random_model(logs), logs.episodes, torch.arange(20)
    state, simulator = take(model.encoder(episodes), rows), Simulator(model)
    held = simulator.imagine(state, rows % 6).state
    replayed = simulator.imagine(state, rows % 6, episodes.obs[rows + 1]).state
    torch.testing.assert_close(held.known[:, -2:], episodes.obs[rows, -2:])
    torch.testing.assert_close(replayed.known[:, -2:], episodes.obs[rows + 1, -2:])


def test_sampling_follows_the_probabilities():
    drawn = sample(torch.tensor([0.0, 0.2, 0.0, 0.8, 0.0]).expand(20_000, 5)).bincount(minlength=5)
    assert drawn[[0, 2, 4]].sum() == 0
    assert drawn[1] / 20_000 == pytest.approx(0.2, abs=0.01)


def test_batches_cover_every_episode_once_a_pass():
    episodes, seen = messy_logs().episodes, []
    batches = shuffled(episodes, rows=40)
    while len(seen) < len(episodes):
        seen += next(batches).group.tolist()
    assert sorted(seen) == list(range(len(episodes)))


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """x' = 0.8 x + a + noise of 0.5; two coins that always agree; a lab that is 70% missing.

    Action 1 pays 2 on average, and ends the episode three times as often as action 0.
    """
    rng, n = np.random.default_rng(0), 3000
    a, x = rng.integers(2, size=(n, 30)), np.zeros((n, 30))
    for t in range(29):
        x[:, t + 1] = 0.8 * x[:, t] + a[:, t] + rng.normal(0, 0.5, n)
    ends = rng.random((n, 30)) < 0.1 + 0.2 * a
    coin, kept = rng.integers(2, size=(n, 30)), ends.cumsum(1) - ends == 0
    lab = np.where(rng.random((n, 30)) < 0.7, np.nan, rng.normal(size=(n, 30)))
    episode, step = np.indices((n, 30))
    columns = {"id": episode, "t": step, "x": x, "coin": coin, "twin": coin, "lab": lab, "a": a}
    columns |= {"r": 2 * a + rng.normal(size=(n, 30)), "done": ends}
    logs = read(
        {name: values[kept] for name, values in columns.items()},
        observations=["x", "coin", "twin", "lab"],
        terminated="done",
    )
    torch.manual_seed(0)
    fitting = Fitting("model", {"width": 32}, "", tmp_path_factory.mktemp("fit"))
    fitting.module.prepare(logs.schema, logs.split("train"), logs.split("validation"))
    fitting.fit()
    return logs, fitting.module.model.eval()


@pytest.mark.parametrize("action", [0, 1])
def test_a_known_process_is_learned(fitted, action):
    logs, model = fitted
    state = model.encoder(logs.split("test"))
    step = Simulator(model).imagine(state, torch.full_like(state.step, action))
    x = logs.schema.features[0]
    before, after = (known[:, 0] * x.std + x.mean for known in (state.known, step.state.known))
    noise = after - 0.8 * before - action
    assert noise.mean() == pytest.approx(0, abs=0.07)
    assert noise.std() == pytest.approx(0.5, abs=0.07)
    assert step.reward.mean() == pytest.approx(2 * action, abs=0.1)
    assert step.end.mean() == pytest.approx(0.1 + 0.2 * action, abs=0.025)
    assert (step.state.known[:, 1] == step.state.known[:, 3]).float().mean() > 0.97
    lab_unchanged = step.state.known[:, -1] == state.known[:, -1]
    assert lab_unchanged.float().mean() == pytest.approx(0.7, abs=0.04)


def test_forecast_errors_are_those_of_the_known_process(fitted):
    logs, model = fitted
    found = forecast(model, logs.split("train"), Beliefs.of(model, logs.split("test"), 1.0))
    # One step ahead: x has only its noise left, and the coins and the lab cannot be predicted.
    best = ((0.5 / logs.schema.features[0].std) ** 2 + 2.3) / 3.3
    assert found.errors["model"][0] == pytest.approx(best, rel=0.08)
    assert found.errors["linear"][0] == pytest.approx(best, rel=0.08)
    assert found.errors["persistence"][0] > 1.7 * best
