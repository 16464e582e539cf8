import copy

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from toys import messy_logs, random_model, read

from controllers.imagination import Imagination
from worldmodel.beliefs import Beliefs
from worldmodel.draws import sample
from worldmodel.dynamics.cores import CORES, GRU, DiagonalSSM
from worldmodel.dynamics.diagnostics import outcomes, responses
from worldmodel.dynamics.finishing import finish
from worldmodel.dynamics.forecasts import forecast
from worldmodel.dynamics.layout import ActionEmbedding
from worldmodel.dynamics.transition import Followed
from worldmodel.logs import pieces
from worldmodel.logs.batches import Shuffled
from worldmodel.pipeline.fitting import Fitting
from worldmodel.products import products
from worldmodel.simulator import Simulator
from worldmodel.tuples import take


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("timing", ["observe_then_act", "same_window"])
def test_stepping_matches_the_whole_sequence_pass(timing, core):
    logs = messy_logs(timing=timing, horizon=6)
    model, episodes = random_model(logs, core), logs.episodes
    whole, simulator = model.encoder(episodes), Simulator(model)
    for start, end in episodes.offsets.unfold(0, 2, 1)[:8]:
        state = simulator.initial(1)
        for row in torch.arange(start, end)[:, None]:
            state = simulator.observe(state, episodes.previous_action[row], episodes.obs[row])
            torch.testing.assert_close(state, take(whole, row), atol=1e-5, rtol=1e-4)


def test_the_written_out_gru_has_the_values_and_gradients_of_torchs():
    core, rows = GRU(3, 4).double(), [torch.randn(n, 3).double() for n in (6, 4, 4, 1)]
    inputs, along = [row.requires_grad_() for row in rows], torch.randn(15, 4).double()
    own, usual = core.run(pack_sequence(inputs)), core(pack_sequence(inputs))[0].data
    torch.testing.assert_close(own, usual)
    slopes = [torch.autograd.grad(m, [*inputs, *core.parameters()], along) for m in (own, usual)]
    torch.testing.assert_close(*slopes)


def test_a_frozen_model_follows_changes_to_its_weights():
    logs = messy_logs()
    frozen, other = random_model(logs).requires_grad_(False), random_model(logs)
    with torch.inference_mode():
        frozen.losses(logs.episodes)
    frozen.load_state_dict(other.state_dict())
    for model in (frozen, copy.deepcopy(frozen)):
        torch.testing.assert_close(model.losses(logs.episodes), other.losses(logs.episodes))


def test_the_faster_products_keep_single_precision():
    left, right = torch.randn(2, 256, 256)
    with products(repeated=True):
        torch.testing.assert_close(
            left @ right, (left.double() @ right.double()).float(), atol=1e-4, rtol=0
        )


def test_exact_batches_cut_only_their_last_episode():
    episodes = messy_logs(200).episodes
    batch = next(Shuffled(episodes, rows=100, exact=True))
    whole = episodes.select(batch.group)
    assert (batch.n_rows, batch.source.tolist()) == (100, whole.source[:100].tolist())
    torch.testing.assert_close(
        Followed.of(batch), take(Followed.of(whole), torch.arange(100)), equal_nan=True
    )


def test_pieces_of_long_episodes_are_read_as_the_whole_ones_are(monkeypatch):
    monkeypatch.setattr(pieces, "LONGEST_WHOLE", 4)
    monkeypatch.setattr(pieces, "WINDOW", 3)
    logs = messy_logs()
    encoder, whole = random_model(logs, "none").encoder, logs.episodes
    cut, among = pieces.in_pieces(whole, torch.arange(30), encoder.layout.gaps)
    some = cut.select(among[torch.randperm(len(among))])
    assert some.lengths.max() == 4 < whole.lengths.max()
    assert sorted(some.source.tolist()) == list(range(whole.offsets[30]))
    for read_off in (encoder, Followed.of):
        expected = take(read_off(whole), some.source)
        torch.testing.assert_close(read_off(some), expected, equal_nan=True)


def test_the_state_space_core_is_a_complex_recurrence():
    core, row = DiagonalSSM(3, 8), torch.randn(1, 3)
    memories = [core.step(row, torch.zeros(1, 8))]
    for _ in range(5):
        memories.append(core.step(0 * row, memories[-1]))
    first, last = (torch.complex(*memories[i].chunk(2, -1)) for i in (0, 5))
    torch.testing.assert_close(last, first * torch.complex(-core.nu.exp(), core.theta).exp() ** 5)


@pytest.mark.parametrize("core", CORES)
def test_only_a_core_with_memory_sees_the_past(core):
    logs = messy_logs(observations=["x"])
    encoder, episodes = random_model(logs, core).encoder, logs.episodes
    before = encoder(episodes).belief[1]
    episodes.obs[0, 0] += 1
    assert torch.equal(encoder(episodes).belief[1], before) == (core == "none")


def test_the_model_knows_how_long_ago_a_value_was_measured():
    x = [None, 1.0, None, None, 2.0, None]
    logs = read({"id": [0] * 5 + [1], "t": range(6), "x": x, "a": [0, 1] * 3, "r": x})
    assert random_model(logs).encoder(logs.episodes).age[:, 0].tolist() == [1, 0, 1, 2, 0, 1]


def test_a_rare_actions_effect_shrinks_towards_the_logged_average():
    logs = read({"id": [0] * 4, "t": range(4), "x": range(4), "a": range(4), "r": range(4)})
    embedding = ActionEmbedding(logs.schema, 1)
    embedding.adapt(torch.tensor([900, 100, 0, 0]))
    embedding.weight.data[:4, 0] = torch.tensor([1.0, 11, 5, 5])
    assert embedding(torch.arange(4))[:, 0].tolist() == pytest.approx([-0.9, 4.5, 0, 0])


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
    batches = Shuffled(episodes, rows=40)
    while len(seen) < len(episodes):
        seen += next(batches).group.tolist()
    assert sorted(seen[: len(episodes)]) == list(range(len(episodes)))


@pytest.fixture(
    scope="module", params=["32-true", pytest.param("bf16-mixed", marks=pytest.mark.slow)]
)
def fitted(request, tmp_path_factory):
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
    fitting = Fitting(
        "model",
        {"width": 32, "trainer": {"precision": request.param}},
        "",
        tmp_path_factory.mktemp("fit"),
    )
    fitting.module.prepare(logs.schema, logs.split("train"), logs.split("validation"))
    fitting.fit()
    model = fitting.module.model.eval()
    finish(model, Beliefs.of(model, logs.split("train"), 1.0))
    return logs, model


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
    found = forecast(
        model, logs.split("train"), Beliefs.of(model, logs.split("test"), 1.0), origins=3000
    )
    # One step ahead: x has only its noise left, and the coins and the lab cannot be predicted.
    best = ((0.5 / logs.schema.features[0].std) ** 2 + 2.3) / 3.3
    assert found.errors["model"][0] == pytest.approx(best, rel=0.08)
    assert found.errors["linear"][0] == pytest.approx(best, rel=0.08)
    assert found.errors["persistence"][0] > 1.7 * best
    assert found.coverage.tolist() == pytest.approx([0.9] * 5, abs=0.04)


def test_responses_and_outcomes_are_those_of_the_known_process(fitted):
    logs, model = fitted
    test = Beliefs.of(model, logs.split("test"), 1.0)
    (found,) = responses(model, test, 2000)
    effect = dict(zip(found.outputs, (found.effect[1] - found.effect[0]).tolist(), strict=True))
    expected = {"Reward": 2, "Chance of ending": 0.2, "x": 1, "coin": 0, "twin": 0, "lab": 0}
    assert effect == pytest.approx(expected, abs=0.1)
    assert 0 < found.error.min() < found.error.max() < 0.1
    for predicted, actual in outcomes(model, test).values():
        high = predicted > predicted.mean()
        assert predicted[high].mean() == pytest.approx(actual[high].mean().item(), rel=0.12)


def test_long_imagined_episodes_stay_like_real_ones(fitted):
    """At random, x settles at mean 2.5 and variance 0.5 / 0.36. The logs seldom get that far."""
    logs, model = fitted
    simulator = Simulator(model)
    state = simulator.start(1000)
    for _ in range(200):
        state = simulator.imagine(state, torch.randint(2, (1000,))).state
    row = logs.schema.decode(model.encoder.layout.collapse(model.encoder.row(state)))
    assert (row["x"].mean(), row["x"].std()) == pytest.approx((2.5, 1.18), abs=0.3)
    assert np.isnan(row["lab"]).mean() == pytest.approx(0.7, abs=0.06)
    assert np.nanstd(row["lab"]) == pytest.approx(1, abs=0.15)


@pytest.fixture(scope="module")
def patchy(tmp_path_factory):
    """y and z share most of their noise. Action 1 is logged only where x is negative."""
    rng, n = np.random.default_rng(0), 12_000
    x, y, noise = rng.normal(size=(3, n))
    a = (rng.random(n) < 0.5) & (x < 0)
    episode, step = np.indices((n // 4, 4)).reshape(2, -1)
    columns = {"id": episode, "t": step, "x": x, "y": y, "z": 0.9 * y + 0.19**0.5 * noise, "a": a}
    logs = read(
        columns | {"r": a * x + rng.normal(size=n)}, observations=["x", "y", "z"], horizon=4
    )
    torch.manual_seed(0)
    section = {"width": 16, "prototypes": 1, "trainer": {"max_epochs": 2}}
    fitting = Fitting("model", section, "", tmp_path_factory.mktemp("fit"))
    fitting.module.prepare(logs.schema, logs.split("train"), logs.split("validation"))
    fitting.fit()
    finish(
        model := fitting.module.model.eval(), train := Beliefs.of(model, logs.split("train"), 1.0)
    )
    return model, train


def test_imagined_noise_is_correlated_as_the_logs_are(patchy):
    model, train = patchy
    drawn = Simulator(model).imagine(train.state, torch.zeros_like(train.state.step)).state.known
    assert drawn[train.state.step < 3].T.corrcoef()[2].tolist() == pytest.approx(
        [0, 0.9, 1], abs=0.04
    )


def test_the_ensemble_disagrees_where_the_logs_are_silent_and_planning_pays_for_it(patchy):
    model, train = patchy
    doubt = model.ensemble.disagreement(train.state.belief, torch.ones_like(train.state.step))
    x = train.state.known[:, 0]
    assert doubt[x > 1].mean() > 1.5 * doubt[(x < -0.3) & (x > -1.3)].mean()

    def paid(pessimism):
        torch.manual_seed(0)
        imagination = Imagination(Simulator(model), train, 4000, 10, pessimism)
        unseen = imagination.state.known[:, 0] > 1
        return imagination.step(torch.ones(4000, dtype=torch.long)).reward[unseen].mean()

    assert paid(1.0) < paid(0.0) - 0.02
