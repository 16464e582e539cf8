"""The recurrent state: for each signal, a delay line and a few exponential averages.

It is linear and has no weights to train. So the logs pass through it once, dead time is one lag,
and a linear map of it is a high-order ARX model.
"""

from typing import NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from worldmodel.dynamics.layout import Layout
from worldmodel.logs.episodes import Episodes
from worldmodel.logs.schema import Schema


class Reach(BaseModel):
    """How far back the state looks."""

    lags: int
    """Of each observation."""
    input_lags: int
    """Of each action and exogenous column. It bounds the dead time that is modelled exactly."""
    spans: list[float]
    """The time constants of the averages, in steps."""
    longest: int
    """The steps over which an episode is valued."""


class Bank(nn.Module):
    """The memory [B, signals, size] of some signals. Its first entry is the latest value.

    With `changes`, the others are differences, which a network reads better than near copies.
    """

    carry: Tensor
    write: Tensor
    basis: Tensor
    rates: Tensor

    def __init__(self, lags: int, spans: list[float], changes: bool = False) -> None:
        super().__init__()
        self.lags, self.size = lags, lags + len(spans)
        rates = 1 - torch.tensor(spans, dtype=torch.float64).reciprocal().neg().exp()
        carry = torch.block_diag(torch.ones(lags - 1).diag(1).double(), (1 - rates).diag())
        write, basis = torch.cat([torch.eye(lags)[0], rates]), torch.eye(self.size).double()
        if changes:
            later = torch.arange(1, self.size)
            basis[later, later], basis[(later - 1) * (later < lags), later] = -1, 1
        buffers = {"carry": basis.inverse() @ carry @ basis, "write": write @ basis}
        for name, values in (buffers | {"basis": basis, "rates": rates}).items():
            self.register_buffer(name, values.float(), persistent=False)

    def steady(self, values: Tensor) -> Tensor:
        """As if the values [B, signals] had always held."""
        return values[..., None] * self.basis.sum(0)

    def forward(self, memory: Tensor, values: Tensor) -> Tensor:
        return torch.addcmul(memory @ self.carry, values[..., None], self.write)

    def run(self, values: Tensor, step: Tensor) -> Tensor:
        """The memory at every row [N, signals], given its step. Each run starts steady."""
        row = torch.arange(len(step))[:, None]
        lagged = values[row - torch.minimum(torch.arange(self.lags), step[:, None])].mT
        rates = torch.where(step[:, None, None] == 0, 1.0, self.rates)
        means, kept = values[..., None] * rates, 1 - rates
        # Each pass doubles the reach of the averages, until what is older no longer counts.
        for power in range(int(step.max()).bit_length()):
            if not (kept > 1e-8).any():
                break
            means = means.addcmul_(kept, means.roll(2**power, 0))
            kept = kept * kept.roll(2**power, 0)
        return torch.cat([lagged, means], -1) @ self.basis


class History(NamedTuple):
    """All that is carried from one step to the next, for B histories."""

    seen: Tensor
    """[B, observed slots, size]"""
    given: Tensor
    """[B, exogenous slots, input size]"""
    controls: Tensor
    """[B, U, input size] The levers' z-scores, then a one-hot for each other action column."""
    context: Tensor
    """[B, context slots]"""
    age: Tensor
    """[B, G] The steps since each column that can be missing was measured."""
    step: Tensor
    """[B] Of the latest observation: -1 before the first."""

    @property
    def latest(self) -> Tensor:
        """[B, V] The latest value in every slot."""
        return torch.cat([self.seen[..., 0], self.context, self.given[..., 0]], -1)


class Memory(nn.Module):
    clock: Tensor
    """[steps, C] What an episode's step says. A series has no such thing."""
    one_hots: Tensor
    """[A + 1, U - D] The last row, of zeros, is what UNKNOWN indexes."""

    def __init__(self, schema: Schema, reach: Reach) -> None:
        super().__init__()
        self.layout, self.n_levers = Layout(schema.features), len(schema.levers)
        self.outputs = Bank(reach.lags, reach.spans, changes=True)
        self.inputs = Bank(reach.input_lags, reach.spans)
        self.features_of_slots = [schema.features[i] for i in self.layout.column]
        roles = [feature.role for feature in self.features_of_slots]
        self.widths = [roles.count(role) for role in ("observation", "context", "exogenous")]
        hots = [torch.eye(n)[p] for n, p in zip(schema.action_shape, schema.parts, strict=True)]
        one_hots = torch.cat([torch.zeros(schema.n_actions, 0), *hots], 1)
        self.register_buffer("one_hots", nn.functional.pad(one_hots, (0, 0, 0, 1)), False)
        self.n_controls = self.n_levers + one_hots.shape[1]
        self.register_buffer("clock", _clock(schema, reach), persistent=False)
        self.size = self.features(self.initial(1)).shape[1]

    def initial(self, n: int) -> History:
        observed, context, exogenous = self.widths
        return History(
            torch.zeros(n, observed, self.outputs.size),
            torch.zeros(n, exogenous, self.inputs.size),
            torch.zeros(n, self.n_controls, self.inputs.size),
            torch.zeros(n, context),
            torch.zeros(n, len(self.layout.gaps)),
            torch.full((n,), -1),
        )

    def control(self, levers: Tensor, action: Tensor) -> Tensor:
        """[B, U] From z-scores [B, D] and joint indices [B]. What is unknown is zero."""
        return torch.cat([levers.nan_to_num(), self.one_hots[action]], -1)

    def applied(self, history: History, control: Tensor) -> History:
        """The history with one more action, before anything has followed it."""
        return history._replace(controls=self.inputs(history.controls, control))

    def observe(self, history: History, control: Tensor, obs: Tensor) -> History:
        """Extend each history by an action [B, U] and the encoded real row [B, F] after it."""
        row, first = self.layout.expand(obs), (history.step < 0)[:, None, None]
        latest = torch.where(row.measured[:, self.layout.column] > 0, row.values, history.latest)
        seen, context, given = latest.split(self.widths, -1)

        def extend(bank: Bank, memory: Tensor, values: Tensor) -> Tensor:
            return torch.where(first, bank.steady(values), bank(memory, values))

        return History(
            extend(self.outputs, history.seen, seen),
            extend(self.inputs, history.given, given),
            extend(self.inputs, history.controls, control),
            context,
            (history.age + 1) * (1 - row.measured[:, self.layout.gaps]),
            history.step + 1,
        )

    def forward(self, episodes: Episodes) -> History:
        """The history at every row: the same as `observe` step by step."""
        assert episodes.levers is not None
        known, step = self.layout.filled(episodes), episodes.step
        seen, context, given = known.values.split(self.widths, -1)
        earlier = self.control(episodes.levers[:, 0], episodes.previous_action)
        return History(
            self.outputs.run(seen, step),
            self.inputs.run(given, step),
            self.inputs.run(earlier, step),
            context,
            episodes.ages(known.measured[:, self.layout.gaps] > 0),
            step,
        )

    def features(self, history: History) -> Tensor:
        """[B, size] What every network reads."""
        seen, given, controls, context, age, step = history
        clock = self.clock[step.clamp(0, len(self.clock) - 1)]
        banks = (bank.flatten(1) for bank in (seen, given, controls))
        return torch.cat([*banks, context, age.log1p(), clock], -1)

    def positions(self) -> History:
        """Where each entry of a history is among the features."""
        empty = self.initial(1)[:5]
        places = torch.arange(self.size).split(
            [*(sizes := [part.numel() for part in empty]), self.size - sum(sizes)]
        )
        shaped = (place.view(part.shape[1:]) for place, part in zip(places, empty, strict=False))
        return History._make([*shaped, places[-1]])

    def reading(self, names: set[str]) -> Tensor:
        """[size] True for the features that come from these context or exogenous columns."""
        chosen = torch.tensor([feature.name in names for feature in self.features_of_slots])
        _, context, exogenous = chosen.split(self.widths)
        at, mask = self.positions(), torch.zeros(self.size, dtype=torch.bool)
        mask[at.context[context]] = mask[at.given[exogenous].flatten()] = True
        return mask


def _clock(schema: Schema, reach: Reach) -> Tensor:
    """Which of the lags lie before the start, how much of each average does, and the time left."""
    if schema.series:
        return torch.zeros(1, 0)
    step = torch.arange(reach.longest)[:, None]
    early = step <= torch.arange(min(reach.input_lags, 16))
    fading, left = (-step / torch.tensor(reach.spans)).exp(), len(step) - step
    return torch.cat([early, fading, left / len(step), 1 / left], -1)
