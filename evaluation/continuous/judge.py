"""From weights and fitted values to intervals and a verdict. A model alone never gives one."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evaluation import checks
from evaluation.continuous.stretches import Stretches
from evaluation.continuous.weights import BANDWIDTHS, Ratios
from evaluation.estimators import ESTIMATORS, Trajectories, capped_wdr, wdr, weighted_mean
from evaluation.intervals import Interval, Statistic, bootstrap, with_gains
from evaluation.judge import PRIMARY, in_plain_values
from evaluation.verdict import FEWEST_EFFECTIVE, MOST_DRIFT, MOST_UNSUPPORTED, Findings

WANTED_EFFECTIVE = 100


class Ledger(NamedTuple):
    """The reward, or one cost, in the held-out stretches. Each tensor is [N]."""

    paid: Tensor
    q: Tensor
    v: Tensor
    logged_v: Tensor
    discount: float
    imputed: float


def _trajectories(at: Stretches, ledger: Ledger, log_ratio: Tensor, trusting: bool) -> Trajectories:
    """Where a log is cut, logged practice takes over. Unless `trusting`, the fitted values know
    nothing of the policy, and only reduce the noise."""
    stops = torch.zeros_like(at.inside).index_put((at.spans.last_rows,), at.is_cut)
    counted, own = at.inside & ~stops, ledger.v if trusting else ledger.logged_v

    def each(values: Tensor, at_stop: Tensor) -> Tensor:
        return torch.where(counted, values, at_stop * stops).double()

    return Trajectories(
        log_ratio.masked_fill(~counted, 0),
        each(ledger.paid, ledger.logged_v),
        each(ledger.q if trusting else own, own),
        each(own, own),
        ledger.discount,
        at.spans,
    )


def _size(x: Trajectories) -> float:
    """Once no stretch has weight, the later steps have no estimate at all."""
    return checks.rewarded_size(x) if x.final_log_weight.isfinite().any() else 0.0


def choose_bandwidth(at: Stretches, ratios: Ratios) -> int:
    """The narrowest that leaves enough effective stretches, by the actions alone."""
    ones = at.inside.double()
    for i, log_ratio in enumerate(ratios.log_ratio[at.rows].unbind(-1)):
        x = Trajectories(log_ratio.masked_fill(~at.inside, 0), ones, ones, ones, 1.0, at.spans)
        if _size(x) >= WANTED_EFFECTIVE:
            return i
    return len(BANDWIDTHS) - 1


class Assessment(NamedTuple):
    findings: Findings
    logged: Interval
    returns: Tensor
    """[W] Logged."""
    estimates: dict[str, dict[str, Any]]

    @property
    def is_weighed(self) -> bool:
        """Whether the logs were random enough for importance sampling."""
        return self.findings.difference.low is not None


def assess(
    at: Stretches, ledger: Ledger, ratios: Ratios, departure: float, resamples: int, seed: int
) -> Assessment:
    """The intervals cover the doubly robust estimate, and one that trusts no fitted value.

    That second one is of a policy part of the way from practice, so both must agree on a gain.
    """
    log_ratio, rare = (
        part[at.rows, choose_bandwidth(at, ratios)] for part in (ratios.log_ratio, ratios.rare)
    )
    x, plain = (_trajectories(at, ledger, log_ratio, trusting) for trusting in (True, False))
    ess, drift = _size(x), checks.weight_drift(x)
    unsupported = float(x.reaching.mean((rare & at.inside).double()).nansum())
    is_sound = ess >= FEWEST_EFFECTIVE and unsupported <= MOST_UNSUPPORTED and drift <= MOST_DRIFT

    logged = partial(weighted_mean, x.returns, None)
    forms: dict[str, Statistic] = {name: partial(f, x) for name, f in ESTIMATORS.items()}
    forms |= {PRIMARY: partial(capped_wdr, x), "plain": partial(wdr, plain)}
    compared = with_gains({name: forms[name] for name in (PRIMARY, "wdr", "plain")}, logged)
    wanted = forms | compared if is_sound else {"logged": logged}
    found = dict.fromkeys(forms | compared, Interval(None)) | bootstrap(
        wanted, at.group, resamples, seed
    )
    if not ratios.are_logged:
        # As for discrete actions, the bias of estimated weights is of the order of their noise.
        found |= {
            name: found[name].blurred(found[f"{PRIMARY} gain"])
            for name in (PRIMARY, f"{PRIMARY} gain")
        }
    trusting = found[f"{PRIMARY} gain"].widened(found["wdr gain"])
    findings = Findings(
        policy=found[PRIMARY].widened(found["wdr"]).widened(found["plain"]),
        difference=trusting.widened(found["plain gain"]),
        trusting=trusting,
        rivals={},
        groups=len(at.group.unique()),
        ess=ess,
        unsupported=unsupported,
        imputed=ledger.imputed,
        return_range=(float(x.returns.min()), float(x.returns.max())),
        departure=departure,
        drift=drift,
    )
    found[PRIMARY] = findings.policy
    estimates = {
        name: in_plain_values(found[name]) | {"ess": ess} for name in (*ESTIMATORS, PRIMARY)
    }
    return Assessment(findings, found["logged"], x.returns, estimates)
