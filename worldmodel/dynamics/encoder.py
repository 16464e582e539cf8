"""The recurrent encoder: a history of observations and actions becomes a belief."""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from worldmodel.dynamics.cores import CORES
from worldmodel.dynamics.layout import ActionEmbedding, Layout, Row
from worldmodel.dynamics.prototypes import Prototypes
from worldmodel.logs.episodes import UNKNOWN, Episodes
from worldmodel.logs.pieces import WINDOW
from worldmodel.logs.schema import Schema
from worldmodel.memo import Memo
from worldmodel.networks import mlp, zeroed

CLOCK_SIZE = 3


class State(NamedTuple):
    """All that is carried from one step to the next, for B histories."""

    belief: Tensor
    """[B, Z] What the heads read: the memory, the current observation and the step."""
    memory: Tensor
    """[B, M]"""
    known: Tensor
    """[B, V] The latest value of each column."""
    age: Tensor
    """[B, G] The steps since each column that can be missing was measured."""
    step: Tensor
    """[B] The step of the latest observation: -1 before the first."""
    cell: Tensor
    """[B] The prototype nearest to the latest observation."""
    action: Tensor
    """[B] The action that led to it, or UNKNOWN."""


class Encoder(nn.Module):
    """A recurrent core over embedded rows. The belief adds its memory to what is seen now."""

    longest: Tensor

    def __init__(
        self, schema: Schema, width: int, memory: int, n_prototypes: int, core: str
    ) -> None:
        super().__init__()
        self.layout = Layout(schema.features)
        self.prototypes = Prototypes(schema.observed, n_prototypes)
        self.horizon = schema.horizon
        self.belief_size = width + CLOCK_SIZE
        self.embed = mlp(self.layout.n_inputs, 2 * width, width)
        self.action = ActionEmbedding(schema, width)
        self.n_gaps = len(self.layout.gaps)
        derived = self.n_gaps + self.layout.scales.shape[1]
        self.derived = nn.Parameter(torch.zeros(derived, 2 * width))
        self.core = CORES[core](width, memory)
        # Starting at zero, history enters the belief only as far as it helps to predict.
        self.recall = nn.Sequential(nn.Dropout(0.2), zeroed(nn.Linear(self.core.size, width)))
        self.register_buffer("longest", torch.tensor(1))
        self.memo = Memo[Tensor]()

    def initial(self, n: int) -> State:
        """n histories in which nothing has happened yet."""
        sizes = self.belief_size, self.core.size, self.layout.n_slots, self.n_gaps
        belief, memory, known, age = (torch.zeros(n, size) for size in sizes)
        step, cell, action = (torch.full((n,), value) for value in (-1, 0, UNKNOWN))
        return State(belief, memory, known, age, step, cell, action)

    def observe(self, state: State, action: Tensor, row: Row) -> State:
        """Extend each history by an action and the row that followed it."""
        known = self.layout.update(state.known, row)
        age = state.age
        if self.n_gaps:
            age = (age + 1) * (1 - row.measured[:, self.layout.gaps])
        seen = self._see(known, age)
        memory = self.core.step(seen + self.action(action), state.memory)
        index = action.argmax(-1) if action.is_floating_point() else action
        return self._state(seen, memory, known, age, state.step + 1, index)

    def forward(self, episodes: Episodes) -> State:
        """The state at every row: the same as `observe` step by step, in one pass."""
        known = self.layout.filled(episodes)
        age = episodes.ages(known.measured[:, self.layout.gaps] > 0)
        seen, previous, step = self._see(known, age), episodes.previous_action, episodes.step
        if episodes.opening:
            step = step + episodes.opening.step[episodes.episode]
        memory = self._remember(seen + self.action(previous), episodes)
        return self._state(seen, memory, known, age, step, previous)

    def row(self, state: State) -> Row:
        """The latest values, and which of them are fresh."""
        return Row(state.known, self.layout.marked(state.age == 0))

    def latest(self, state: State) -> Tensor:
        return self.layout.latest(state.known, state.age, state.step)

    def _see(self, known: Row, age: Tensor) -> Tensor:
        """Besides the latest values: how stale each is, and each scale as a number."""
        (first, _, second), layout = cast(list[nn.Linear], self.embed), self.layout

        def weight() -> Tensor:
            """A scale's number is linear in its slots, so its weights fold into theirs."""
            of_scales = layout.scales @ self.derived[self.n_gaps :]
            own = first.weight.T + nn.functional.pad(of_scales, (0, 0, 0, self.n_gaps))
            return torch.cat([own, self.derived[: self.n_gaps]])

        inputs = layout.inputs(known)
        if self.n_gaps:
            inputs = torch.cat([inputs, torch.minimum(age, self.longest).log1p()], -1)
        hidden = torch.addmm(first.bias, inputs, self.memo(weight, first.weight, self.derived))
        return second(nn.functional.silu(hidden))

    def _remember(self, inputs: Tensor, episodes: Episodes) -> Tensor:
        """[N, M] The memory at every row. Training cuts long episodes into parallel windows."""
        starts = episodes.step == 0
        if self.training:
            # At a random phase, so that no step is always seen with a cold memory.
            phase = torch.randint(WINDOW, (len(episodes),))[episodes.episode]
            is_long = episodes.lengths[episodes.episode] > WINDOW
            starts = starts | is_long & (episodes.step % WINDOW == phase)
        run = starts.cumsum(0) - 1
        position = torch.arange(len(run)) - starts.nonzero()[run, 0]
        # Packed order: by position, and then the longest run first. Nothing is padded.
        rank = run.bincount().argsort(descending=True, stable=True).argsort()
        order = (position * len(rank) + rank[run]).argsort()
        packed = PackedSequence(inputs.index_select(0, order), position.bincount().cpu())
        return self.core.run(packed).index_select(0, order.argsort())

    def _state(
        self, seen: Tensor, memory: Tensor, known: Row, age: Tensor, step: Tensor, action: Tensor
    ) -> State:
        summary = nn.functional.layer_norm(seen + self.recall(memory), seen.shape[1:])
        belief = torch.cat([summary, self._clock(step)], dim=-1)
        # The likelihood does not read the cell.
        cell = torch.zeros_like(step) if self.training else self.prototypes.nearest(known)
        return State(belief, memory, known.values, age, step, cell, action)

    def _clock(self, step: Tensor) -> Tensor:
        """Time gone, held at the longest training episode; and the horizon's nearness, twice."""
        gone = torch.minimum(step, self.longest).log1p() / self.longest.log1p()
        if self.horizon is None:
            return nn.functional.pad(gone[:, None], (0, CLOCK_SIZE - 1))
        left = (self.horizon - step).clamp(min=1)
        return torch.stack([gone, 2 / left, 2 - 2 * left / self.horizon], dim=-1)
