"""What stands between the actor and the process: hard rules, masks and the guardian."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from worldmodel.continuous.actor import Actor
from worldmodel.continuous.memory import History
from worldmodel.continuous.model import ContinuousModel
from worldmodel.continuous.recording import Recording
from worldmodel.draws import scattered
from worldmodel.guardian import Guard, Guardian, coordinates
from worldmodel.logs.batches import CHUNK_ROWS
from worldmodel.networks import pick
from worldmodel.safety import GuardConfig
from worldmodel.tuples import take

RETREAT = (0.0, 0.25, 0.5, 0.75, 1.0)
"""How far an unsupported action is moved towards practice's, in turn."""
LINE, SCATTER = 33, 64


class Raw(NamedTuple):
    """What the hard rules read, in the user's units. NaN is unknown."""

    latest: Tensor
    """[B, F]"""
    previous: Tensor
    """[B, action columns]"""


class Decision(NamedTuple):
    control: Tensor
    """[B, U]"""
    values: Tensor
    """[B, action columns] The same in the user's units, with text as positions."""
    supported: Tensor
    """[B] False where the logs cannot vouch for it. It is then logged practice's."""
    overruled: Tensor
    """[B] True where the guardian did not support the actor's own choice."""
    broken: Tensor
    """[B] True if no action was found that keeps the rules."""


def guarded_steps(model: ContinuousModel, latest: Tensor, control: Tensor) -> tuple[Tensor, Tensor]:
    """The guardian's points [..., V + D], and the joint index [...] of the discrete columns."""
    n, joint = model.memory.n_levers, torch.zeros(control.shape[:-1], dtype=torch.long)
    if model.schema.actions:
        joint = (control[..., n:] @ model.memory.one_hots[:-1].T).argmax(-1)
    return torch.cat([latest, control[..., :n]], -1), joint


def fit_guardian(
    config: GuardConfig, model: ContinuousModel, train: Recording, held_out: Recording
) -> Guardian | None:
    if config.kind == "none":
        return None
    seen, new = (
        guarded_steps(model, logs.history.latest[logs.acted], logs.control[logs.acted])
        for logs in (train, held_out)
    )
    schema, group = model.schema, held_out.group[held_out.acted]
    return Guardian.of_steps(config, coordinates(schema), schema.n_actions, seen, new, group)


class Pilot(nn.Module):
    """The policy as it is evaluated and deployed. It is deterministic."""

    def __init__(self, model: ContinuousModel, actor: Actor, guard: Guard) -> None:
        super().__init__()
        self.model, self.actor, self.schema = model, actor, model.schema
        self.rulebook, self.guardian = guard
        self.has_rules = bool(self.rulebook.rules or self.schema.allowed)
        figures = [
            [c.mean, c.std, c.low, c.high, actor.law.max_change.get(c.name, torch.inf)]
            for c in self.schema.levers
        ]
        self.figures = torch.tensor(figures, dtype=torch.float64).view(-1, 5).T
        self.needs, n = self.schema.needs, len(figures)
        line = torch.linspace(0, 1, LINE)[:, None, None].expand(-1, n, n)
        scatter = scattered(SCATTER, n + 1)
        self.places = torch.cat(
            [line.masked_fill(torch.eye(n) == 0, -1).flatten(0, 1), scatter[:, 1:]]
        )
        """[candidates, D] Where each lever is between its limits, or -1 to stay as wanted."""
        self.retreat = torch.tensor(RETREAT)[:, None]
        self.joints = (scatter[:, 0] * self.schema.n_actions).long()

    def imagined(self, history: History, follows: Tensor) -> Raw:
        """Raw values from a history that has no others."""
        encoded = self.model.memory.layout.latest(history.latest, history.age, history.step)
        latest = self.rulebook.decode(encoded)
        before = self._in_units(history.controls[:, None, :, 0].detach())[:, 0]
        return Raw(latest, before.masked_fill(~follows[:, None], torch.nan))

    def _in_units(self, controls: Tensor) -> Tensor:
        mean, std, n = self.figures[0], self.figures[1], self.actor.n_levers
        _, joint = guarded_steps(self.model, controls[..., :0], controls)
        return torch.cat(
            [self.rulebook.choices[joint], controls[..., :n].double() * std + mean], -1
        )

    def values(self, controls: Tensor, raw: Raw) -> Tensor:
        """[B, K, action columns] Limited again in the user's units, where rounding cannot tell."""
        (_, _, low, high, move), n = self.figures, len(self.schema.actions)
        values, before = self._in_units(controls), raw.previous[:, None, n:]
        near = values[..., n:].maximum(before - move).minimum(before + move)
        levers = torch.where(before.isnan(), values[..., n:], near).maximum(low).minimum(high)
        return torch.cat([values[..., :n], levers], -1)

    def faults(self, controls: Tensor, raw: Raw) -> Tensor:
        """[B, K] The rules that each candidate breaks. One that it may break counts for little."""
        _, joint = guarded_steps(self.model, controls[..., :0], controls)
        faults = 1e3 * ((raw.latest == 0).float() @ self.needs).gather(1, joint)
        if not self.rulebook.rules:
            return faults
        broken = self.rulebook.broken(*raw, self.values(controls, raw))
        return faults + torch.where(broken.isnan(), 2.0**-10, broken).sum(0).float()

    def lawful(self, control: Tensor, history: History, follows: Tensor, raw: Raw) -> Tensor:
        """[B, U] The control, or else the nearest of a fixed set of others that keeps the rules."""
        n, one_hots = self.actor.n_levers, self.model.memory.one_hots[:-1]
        own, size = control.detach()[:, None], control.shape[0]
        low, high = (end.detach()[..., None, :] for end in self.actor.bounds(history, follows))
        levers = torch.where(self.places < 0, own[..., :n], low + self.places * (high - low))
        moved = torch.cat([own[..., :n].expand(-1, 1 + len(one_hots), -1), levers], 1)
        chosen = [
            own[..., n:],
            one_hots.expand(size, -1, -1),
            own[..., n:].expand(-1, n * LINE, -1),
            one_hots[self.joints].expand(size, -1, -1),
        ]
        candidates = torch.cat([moved, torch.cat(chosen, 1)], -1)
        faults = self.faults(candidates, raw)
        distance = (candidates - own).square().sum(-1)
        best = distance.masked_fill(faults > faults.amin(1, keepdim=True), torch.inf).argmin(1)
        return _chosen(candidates, best) + (control - control.detach())

    def margin(self, latest: Tensor, control: Tensor) -> Tensor:
        """[...] How far each step's score is above the guardian's threshold."""
        assert self.guardian
        points, joint = guarded_steps(self.model, latest, control)
        scores = self.guardian.score(points.flatten(0, -2) @ self.guardian.to_points)
        return pick(scores, joint.flatten()).view(joint.shape) - self.guardian.threshold

    def usual(self, history: History, follows: Tensor) -> Tensor:
        wanted = self.actor.usual(self.model.memory.features(history))
        return self.actor.limited(wanted, history, follows)

    def forward(self, history: History, follows: Tensor, raw: Raw | None = None) -> Decision:
        """Real histories come with their `raw` values."""
        familiar = torch.ones_like(follows) if raw is None else self.rulebook.familiar(raw.latest)
        raw = raw or self.imagined(history, follows)
        ends = [self.actor(history, follows).control]
        ends += [self.usual(history, follows)] if self.guardian else []
        if self.has_rules:
            ends = [self.lawful(control, history, follows, raw) for control in ends]
        control, supported, overruled = ends[0], torch.ones_like(follows), ~torch.ones_like(follows)
        if self.guardian:
            is_lever = torch.arange(control.shape[1]) < self.actor.n_levers
            share = torch.where(is_lever, self.retreat, self.retreat // 1)
            line = control[:, None] * (1 - share) + ends[1][:, None] * share
            latest = history.latest[:, None].expand(-1, len(RETREAT), -1)
            fine = (self.margin(latest, line) >= 0) & familiar[:, None]
            if self.has_rules:
                faults = self.faults(line, raw)
                fine = fine & (faults <= faults[:, :1])
            supported, overruled = fine.any(1), ~fine[:, 0]
            first = torch.where(supported, fine.float().argmax(1), len(RETREAT) - 1)
            control = _chosen(line, first)
        broken = (
            self.faults(control[:, None], raw)[:, 0] >= 1 if self.has_rules else overruled & False
        )
        return Decision(
            control, self.values(control[:, None], raw)[:, 0], supported, overruled, broken
        )

    @torch.no_grad()
    def at(self, logs: Recording) -> Decision:
        """What it would do after each logged history."""
        parts = torch.arange(logs.n_rows).split(CHUNK_ROWS // 4)
        found = [self(take(logs.history, rows), logs.follows[rows]) for rows in parts]
        return Decision(*map(torch.cat, zip(*found, strict=True)))


def _chosen(candidates: Tensor, index: Tensor) -> Tensor:
    return candidates.gather(1, index[:, None, None].expand(-1, 1, candidates.shape[2]))[:, 0]
