"""The control law that every continuous controller trains: a base, plus a network's correction."""

from typing import Literal, NamedTuple

import torch
from pydantic import BaseModel, FiniteFloat
from torch import Tensor, nn

from worldmodel.continuous.memory import History
from worldmodel.continuous.model import ContinuousModel
from worldmodel.continuous.regressor import WIDEST, Scaling
from worldmodel.draws import sample
from worldmodel.errors import InputError
from worldmodel.networks import mlp, zeroed

Base = Literal["practice", "none"]
ZOOM = (3.0, 15.0, 75.0)
"""A setpoint's error is shown at these magnifications, since control works on its small values."""
LEAK = 0.1


class Pid(BaseModel, extra="forbid"):
    """In the velocity form. Gains are in the action's units for each of the error's, per step."""

    measured: str
    setpoint: FiniteFloat | str
    p: FiniteFloat = 0.0
    i: FiniteFloat = 0.0
    d: FiniteFloat = 0.0


class Law(BaseModel):
    """With the model, all that is needed to build an actor again."""

    width: int
    base: Base
    pid: dict[str, Pid] = {}
    held: list[str] = []
    """The action columns that are left to logged practice."""
    max_change: dict[str, float] = {}


class Proposal(NamedTuple):
    control: Tensor
    """[B, U] Within the bounds and the limits on moves."""
    wanted: Tensor
    """[B, U] The levers before those limits, then the logits of the choices."""


class Actor(nn.Module):
    """`follows` [B] is false where the action before is unknown, so that no move is limited."""

    free: Tensor
    """[U] 0 for the slots of held columns."""
    limits: Tensor
    """[3, D] Each lever's bounds and largest move, as z-scores."""

    def __init__(self, model: ContinuousModel, law: Law) -> None:
        super().__init__()
        schema, memory = model.schema, model.memory
        self.law, self.schema, self.n_levers = law, schema, len(schema.levers)
        self.parts = memory, model.practice  # A tuple, since they are not the actor's to train.
        self.slots = {f.name: i for i, f in enumerate(memory.features_of_slots) if not f.n_codes}
        self._refuse_unknown_names()
        pairs = torch.zeros(len(memory.features_of_slots) + 1, len(schema.setpoints))
        for i, pair in enumerate(schema.setpoints.items()):
            wanted, seen = (memory.features_of_slots[self.slots[name]] for name in pair)
            unit = seen.std or 1.0
            pairs[[self.slots[name] for name in pair], i] = torch.tensor([wanted.std / unit, -1])
            pairs[-1, i] = (wanted.mean - seen.mean) / unit
        self.register_buffer("pairs", torch.kron(pairs, torch.tensor([ZOOM])), persistent=False)

        self.scaling = Scaling(memory.size)
        self.size = memory.size + len(ZOOM) * len(schema.setpoints)
        self.network = mlp(self.size, law.width, memory.n_controls, layers=2)
        zeroed(self.network[-1])  # type: ignore[arg-type]
        names = [c.name for c in schema.levers] + [c.name for c in schema.actions for _ in c.values]
        self.register_buffer(
            "free", torch.tensor([n not in law.held for n in names]).float(), False
        )
        limits = [
            [(c.low - c.mean) / c.std, (c.high - c.mean) / c.std, move / c.std]
            for c in schema.levers
            for move in [law.max_change.get(c.name, 1e6 * c.std)]
        ]
        self.register_buffer("limits", torch.tensor(limits).view(-1, 3).T, persistent=False)

    def _refuse_unknown_names(self) -> None:
        levers, observed = [c.name for c in self.schema.levers], self.schema.observed
        for name, pid in self.law.pid.items():
            if name not in levers:
                raise InputError(f"controller.pid: {name!r} is not a continuous action.")
            if pid.measured not in {f.name for f in observed} & set(self.slots):
                raise InputError(f"controller.pid: {pid.measured!r} is not a numeric observation.")
            if isinstance(pid.setpoint, str) and pid.setpoint not in self.slots:
                raise InputError(f"controller.pid: give {pid.setpoint!r} a role in data.")
            if pid.d and self.parts[0].outputs.lags < 3:
                raise InputError("controller.pid: these logs are too small for a `d` term.")

    def inputs(self, history: History, features: Tensor) -> Tensor:
        scaled = self.scaling(features).clamp(-WIDEST, WIDEST)
        if not self.schema.setpoints:
            return scaled
        pairs = self.get_buffer("pairs")
        return torch.cat([scaled, torch.addmm(pairs[-1], history.latest, pairs[:-1]).tanh()], -1)

    def usual(self, features: Tensor) -> Tensor:
        """[B, U] Logged practice's mean levers, and the logits of its choices."""
        mean = self.parts[1](features).mean[0]
        if not self.schema.actions:
            return mean
        logits = nn.functional.logsigmoid(mean[:, self.n_levers :])
        return torch.cat([mean[:, : self.n_levers], logits], -1)

    def forward(
        self,
        history: History,
        follows: Tensor,
        network: nn.Module | None = None,
        explore: bool = False,
    ) -> Proposal:
        """`network` stands in for the actor's own. With `explore`, choices are drawn at random."""
        features, law = self.parts[0].features(history), self.law
        wanted = (network or self.network)(self.inputs(history, features)) * self.free
        if law.base == "practice" or law.held:
            base = self.usual(features) * (1 if law.base == "practice" else 1 - self.free)
        else:
            base = torch.zeros_like(wanted)
        if law.pid:
            columns = list(base.unbind(1))
            for i, lever in enumerate(self.schema.levers):
                if lever.name in law.pid and lever.name not in law.held:
                    columns[i] = self._pid(history, follows, i)
            base = torch.stack(columns, 1)
        return Proposal(self.limited(base + wanted, history, follows, explore), base + wanted)

    def bounds(self, history: History, follows: Tensor) -> tuple[Tensor, Tensor]:
        """[B, D] or [D] each. The bounds come first, if the action before was outside them."""
        low, high, move = self.limits
        if not self.law.max_change:
            return low, high
        before = history.controls[:, : self.n_levers, 0]
        move = torch.where(follows[:, None], move, 1e6)
        return (before - move).clamp(low, high), (before + move).clamp(low, high)

    def limited(
        self, wanted: Tensor, history: History, follows: Tensor, explore: bool = False
    ) -> Tensor:
        raw = wanted[:, : self.n_levers]
        levers = raw.clamp(*self.bounds(history, follows))
        if raw.requires_grad:
            # A saturated action keeps only the gradient that would bring it back.
            side = (beyond := raw - levers).detach()
            beyond.register_hook(lambda slope: slope * (slope * side > 0))
            levers = levers + LEAK * (beyond - side)
        if not self.schema.actions:
            return levers
        choices = []
        for logits in wanted[:, self.n_levers :].split(self.schema.action_shape, -1):
            chosen = sample(logits.softmax(-1)) if explore else logits.argmax(-1)
            choices.append((chosen[:, None] == torch.arange(logits.shape[1])).float())
        return torch.cat([levers, *choices], -1)

    def log_chance(self, wanted: Tensor, control: Tensor) -> Tensor:
        """[...] Of a control's choices, given their logits."""
        total, n = torch.zeros(control.shape[:-1]), self.n_levers
        for size in self.schema.action_shape:
            logits, chosen, n = wanted[..., n : n + size], control[..., n : n + size], n + size
            total = total + (logits.log_softmax(-1) * chosen).sum(-1)
        return total

    def _pid(self, history: History, follows: Tensor, place: int) -> Tensor:
        memory, lever = self.parts[0], self.schema.levers[place]
        pid = self.law.pid[lever.name]

        def raw(name: str) -> tuple[Tensor, Tensor]:
            """A column's value, and its latest change."""
            slot, feature = self.slots[name], memory.features_of_slots[self.slots[name]]
            now = history.latest[:, slot]
            change = torch.zeros_like(now)
            if feature.role == "observation" and memory.outputs.lags > 1:
                change = history.seen[:, slot, 1]
            elif feature.role == "exogenous" and memory.inputs.lags > 1:
                change = now - history.given[:, slot - sum(memory.widths[:2]), 1]
            return now * feature.std + feature.mean, change * feature.std

        measured, rise = raw(pid.measured)
        wanted, shift = raw(pid.setpoint) if isinstance(pid.setpoint, str) else (pid.setpoint, 0.0)
        move = pid.p * (shift - rise) + pid.i * (wanted - measured)
        if pid.d:
            slot = self.slots[pid.measured]
            earlier_rise = history.seen[:, slot, 2] * memory.features_of_slots[slot].std
            move = move - pid.d * (rise - earlier_rise)
        first = ((pid.p + pid.i) * (wanted - measured) - lever.mean) / lever.std
        return torch.where(follows, history.controls[:, place, 0] + move / lever.std, first)
