import itertools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from evaluation import counterfactual as cf
from evaluation.estimators import ESTIMATORS, Trajectories, capped_wdr, effective_size, wdr
from evaluation.intervals import Interval, _student_quantile, bootstrap
from evaluation.spans import Spans
from worldmodel.networks import pick


class Case:
    """One worked example, as flat steps."""

    def __init__(self, shared, index):
        self.raw = json.loads((shared / "ope_cases.json").read_text())["cases"][index]
        self.lengths = [len(episode) for episode in self.raw["episodes"]]
        self.action = self["action"].long()
        self.step = torch.cat([torch.arange(n) for n in self.lengths])

    def __getitem__(self, key):
        values = [step[key] for episode in self.raw["episodes"] for step in episode]
        return torch.tensor(
            json.loads(json.dumps(values).replace("null", "NaN")), dtype=torch.float64
        )

    def pad(self, values, fill=0.0):
        return pad_sequence(values.split(self.lengths), batch_first=True, padding_value=fill)


@pytest.mark.parametrize("index", range(3))
def test_standard_estimators_match_the_worked_cases(shared, index):
    case = Case(shared, index)
    x = Trajectories(
        case.pad(pick(case["pi_e"] / case["pi_b"], case.action).log()),
        case.pad(case["reward"]),
        case.pad(pick(case["q"], case.action)),
        case.pad((case["pi_e"] * case["q"]).sum(-1)),
        case.raw["gamma"],
    )
    expected = case.raw["expected"]
    for name, estimator in ESTIMATORS.items():
        assert estimator(x).item() == pytest.approx(expected[name], abs=1e-9), name
    assert x.returns.mean().item() == pytest.approx(expected["behaviour_mean"], abs=1e-9)
    sizes = effective_size(x.relative_weight).tolist()
    assert sizes == pytest.approx(expected["ess_per_step"], abs=1e-9)


@pytest.mark.parametrize("form", ["design", "wbar", "wbar_pooled"])
@pytest.mark.parametrize("index", range(3))
def test_c_pdis_matches_the_worked_cases(shared, index, form):
    case = Case(shared, index)
    notes = case["annotations"]
    shares = cf.equal_shares(case.action, notes)
    torch.testing.assert_close(shares, case["weights"])
    kind = case["state"].long() + 100 * case.step * (form == "wbar")
    estimated = cf.augmented_behaviour(case["pi_b"], case.action, shares, kind)
    given = case["pi_e"], case["pi_b_plus"] if form == "design" else estimated, shares, case.action
    ratio, annotated = cf.step_terms(*given, notes)
    ratio, mass = case.pad(ratio, 1.0), cf.step_terms(*given, notes.isfinite().double())[1]
    returns = cf.c_pdis_returns(
        ratio, case.pad(case["reward"]), case.pad(annotated), case.raw["gamma"]
    )
    weights = cf.c_pdis_weights(ratio, case.pad(mass))

    expected = case.raw["expected"][f"cpdis_{form}"]
    assert returns.tolist() == pytest.approx(expected["per_episode"], abs=1e-9)
    assert returns.sum() / weights.sum() == pytest.approx(expected["self_normalised"], abs=1e-9)
    assert effective_size(weights).item() == pytest.approx(expected["ess"], abs=1e-9)


def test_estimators_by_hand():
    ratio = torch.tensor([[2.0, 0.5], [1.0, 1.0]])
    reward = torch.tensor([[1.0, 4.0], [3.0, 0.0]])
    q, v = torch.tensor([[2.0, 3.0], [1.0, 0.0]]), torch.tensor([[1.0, 2.0], [2.0, 0.0]])
    x = Trajectories(ratio.log(), reward, q, v, 0.5)
    expected = {"is": 3, "wis": 3, "pdis": 3.5, "cwpdis": 5 / 3 + 1, "dr": 2.75, "wdr": 29 / 12}
    assert {name: f(x).item() for name, f in ESTIMATORS.items()} == pytest.approx(expected)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_estimator_is_exact_over_all_possible_episodes(name):
    behaviour, target = torch.tensor([0.7, 0.3]), torch.tensor([0.2, 0.8])
    action = torch.tensor(list(itertools.product((0, 1), repeat=3)))
    wrong_q = torch.tensor([5.0, -2.0])
    reward = action.cumprod(1).float()
    v = (target @ wrong_q).expand(8, 3)
    x = Trajectories((target / behaviour)[action].log(), reward, wrong_q[action], v, 0.9)
    estimate = ESTIMATORS[name](x, behaviour[action].prod(1))
    assert estimate.item() == pytest.approx(0.8 + 0.9 * 0.8**2 + 0.81 * 0.8**3, abs=1e-5)


@given(st.integers(0, 10_000), st.sampled_from(list(ESTIMATORS)))
def test_counts_equal_repeats_and_padding_changes_nothing(seed, name):
    parts = torch.randn(4, 5, 3, generator=torch.Generator().manual_seed(seed)).double()
    counts = torch.tensor([2, 0, 1, 3, 1])
    repeated = torch.nn.functional.pad(parts.repeat_interleave(counts, 1), (0, 2))
    estimator = ESTIMATORS[name]
    torch.testing.assert_close(
        estimator(Trajectories(*parts, 0.9), counts.double()),
        estimator(Trajectories(*repeated, 0.9)),
    )


def test_long_episodes_do_not_overflow_and_no_weight_is_no_estimate():
    ones = torch.ones(2, 3000, dtype=torch.float64)
    for name in ("wis", "cwpdis", "wdr"):
        assert ESTIMATORS[name](Trajectories(ones, ones, 0 * ones, 0 * ones, 1.0)) == 3000
        assert ESTIMATORS[name](Trajectories(-torch.inf * ones, ones, ones, ones, 1.0)).isnan()


def test_normalised_c_pdis_shares_each_steps_weight_with_its_annotations():
    ratio, reward, annotated_ratio = torch.tensor(
        [[[0.5, 2.0], [1.5, 1e-3]], [[1.0, 2.0], [0.0, 4.0]], [[2.0, 0.0], [0.0, 0.0]]]
    )
    x = Trajectories(ratio.log(), reward, 0 * reward, 0 * reward, 0.5)
    # Half of the first step's weight of 4 is an annotation of 10. The other half goes on.
    later = (1.0 * 2 + 1.5e-3 * 4) / 1.0015
    found = cf.weighted_c_pdis(x, 10 * annotated_ratio, annotated_ratio)
    assert found.item() == pytest.approx((0.5 * 1 + 2 * 10) / 4 + 0.5 * 0.5 * later)
    assert cf.weighted_c_pdis(x, 0 * reward, 0 * reward) == pytest.approx(ESTIMATORS["cwpdis"](x))


def test_capped_weights_by_hand():
    """Of four episodes, the first has weights 8, 1, 3 and then 0. The cap is 2."""
    ratio, zeros = torch.ones(4, 4), torch.zeros(4, 4)
    ratio[0] = torch.tensor([8, 1 / 8, 3, 0])
    x = Trajectories(ratio.log(), zeros.index_fill(0, torch.tensor(0), 1), zeros, zeros, 1.0)
    assert wdr(x) == pytest.approx(8 / 11 + 1 / 4 + 3 / 6)
    assert capped_wdr(x) == pytest.approx(2 / 5 + 1 / 4 + 2 / 5)


@given(st.integers(0, 10_000))
def test_the_augmented_policy_of_a_known_design_is_the_mean_share(seed):
    generator, action = torch.Generator().manual_seed(seed), torch.arange(5)
    behaviour = torch.randn(5, generator=generator).softmax(0).expand(5, 5)
    asked = (torch.rand(5, generator=generator) < 0.5).expand(5, 5)
    shares = cf.equal_shares(action, torch.where(asked, 0.0, torch.nan))
    found = cf.behaviour_when_asked(behaviour, action, shares, asked)
    torch.testing.assert_close(found, behaviour @ shares)


def mean_of(values):
    return {"mean": lambda counts: counts @ values / counts.sum(-1)}


def test_intervals_cover_the_truth_when_episodes_come_in_groups():
    group, covered = torch.arange(25).repeat_interleave(8), 0
    for seed in range(200):
        values = (torch.randn(25)[group] + 0.3 * torch.randn(200)).double()
        found = bootstrap(mean_of(values), group, resamples=200, seed=seed)["mean"]
        covered += found.low <= 0 <= found.high
    assert 184 <= covered <= 198


def test_too_few_groups_give_no_interval():
    found = bootstrap(mean_of(torch.arange(6.0).double()), torch.tensor([0, 0, 1, 1, 2, 2]))
    assert found["mean"] == Interval(2.5, None, None)


@pytest.mark.parametrize(("freedom", "tabled"), [(2, 4.303), (5, 2.571), (30, 2.042)])
def test_student_quantile(freedom, tabled):
    assert _student_quantile(freedom) == pytest.approx(tabled, rel=0.01)


@pytest.mark.parametrize("order", ["shuffled", "sorted"])
def test_rotated_resamples_give_the_exact_width(order):
    values = torch.randn(4000, dtype=torch.float64)
    values = values.sort().values if order == "sorted" else values
    mean = {"mean": lambda counts: counts @ values / counts.sum(-1)}
    _, low, high = bootstrap(mean, torch.arange(4000))["mean"]
    assert high - low == pytest.approx(2 * 1.96 * values.std().item() / 4000**0.5, rel=0.08)


@given(
    st.integers(0, 10_000), st.sampled_from([*ESTIMATORS.values(), capped_wdr, cf.weighted_c_pdis])
)
def test_ragged_episodes_give_the_figures_of_padded_ones(seed, estimator):
    torch.manual_seed(seed)
    lengths = torch.cat([torch.randint(1, 4, (30,)), torch.randint(4, 9, (5,)), torch.tensor([20])])
    spans = Spans(lengths[torch.randperm(36)])
    parts, counts = torch.randn(6, int(lengths.sum())).double(), torch.rand(3, 36).double()
    parts[0, torch.randint(len(parts.T), (3,))], parts[5] = -torch.inf, parts[5].abs()
    padded = pad_sequence(parts.T.split(spans.lengths.tolist()), batch_first=True).unbind(-1)
    ragged, dense = Trajectories(*parts[:4], 0.9, spans), Trajectories(*padded[:4], 0.9)
    n = 6 if estimator is cf.weighted_c_pdis else 4
    assert len(spans.bands) > 1
    torch.testing.assert_close(
        estimator(ragged, *parts[4:n], counts),
        estimator(dense, *padded[4:n], counts),
        equal_nan=True,
    )
    torch.testing.assert_close(ragged.weights.sizes(), effective_size(dense.relative_weight))


def test_one_long_episode_does_not_pad_the_rest():
    spans = Spans(torch.tensor([2] * 50_000 + [100_000]))
    assert sum(band.rows.numel() for band in spans.bands) == 200_000
    ones = torch.ones(200_000, dtype=torch.float64)
    x = Trajectories(0 * ones, ones, 0 * ones, 0 * ones, 1.0, spans)
    assert wdr(x).item() == pytest.approx(200_000 / 50_001)
