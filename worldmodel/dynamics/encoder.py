"""The recurrent encoder: a history of observations and actions becomes a belief."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from worldmodel.dynamics.layout import ActionEmbedding, Layout, Row
from worldmodel.dynamics.prototypes import Prototypes
from worldmodel.logs.episodes import Episodes
from worldmodel.logs.schema import Schema
from worldmodel.networks import mlp, zeroed

CLOCK_SIZE = 3
WINDOW = 64


class State(NamedTuple):
    """All that is carried from one step to the next, for B histories."""

    belief: Tensor
    """[B, Z] What the heads read: the memory, the current observation and the step."""
    memory: Tensor
    """[B, M]"""
    known: Tensor
    """[B, V] The latest value of each column."""
    step: Tensor
    """[B] The step of the latest observation: -1 before the first."""
    cell: Tensor
    """[B] The prototype nearest to the latest observation."""


class Encoder(nn.Module):
    """A GRU over embedded rows. The belief adds what it remembers to what is seen now."""

    longest: Tensor

    def __init__(self, schema: Schema, width: int, memory: int, n_prototypes: int) -> None:
        super().__init__()
        self.layout = Layout(schema.features)
        self.prototypes = Prototypes(schema.observed, n_prototypes)
        self.horizon = schema.horizon
        self.belief_size = width + CLOCK_SIZE
        self.embed = mlp(self.layout.n_inputs, 2 * width, width)
        self.action = ActionEmbedding(schema, width)
        self.core = nn.GRU(width, memory)
        # Starting at zero, history enters the belief only as far as it helps to predict.
        self.recall = nn.Sequential(nn.Dropout(0.2), zeroed(nn.Linear(memory, width)))
        self.register_buffer("longest", torch.tensor(1))

    def initial(self, n: int) -> State:
        """n histories in which nothing has happened yet."""
        sizes = self.belief_size, self.core.hidden_size, self.layout.n_slots
        belief, memory, known = (torch.zeros(n, size) for size in sizes)
        return State(belief, memory, known, torch.full((n,), -1), torch.zeros(n, dtype=torch.long))

    def observe(self, state: State, action: Tensor, row: Row) -> State:
        """Extend each history by an action and the row that followed it."""
        known = self.layout.update(state.known, row)
        seen = self.embed(self.layout.inputs(known))
        memory = self.core((seen + self.action(action))[None], state.memory[None])[0][0]
        return self._state(seen, memory, known, state.step + 1)

    def forward(self, episodes: Episodes) -> State:
        """The state at every row: the same as `observe` step by step, in one pass."""
        known = self.layout.filled(episodes)
        seen = self.embed(self.layout.inputs(known))
        inputs = seen + self.action(episodes.previous_action)
        return self._state(seen, self._remember(inputs, episodes), known, episodes.step)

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
        packed = PackedSequence(inputs.index_select(0, order), position.bincount())
        return self.core(packed)[0].data.index_select(0, order.argsort())

    def _state(self, seen: Tensor, memory: Tensor, known: Row, step: Tensor) -> State:
        summary = nn.functional.layer_norm(seen + self.recall(memory), seen.shape[1:])
        belief = torch.cat([summary, self._clock(step)], dim=-1)
        return State(belief, memory, known.values, step, self.prototypes.nearest(known))

    def _clock(self, step: Tensor) -> Tensor:
        """Time gone, held at the longest training episode; and the horizon's nearness, twice."""
        gone = torch.minimum(step, self.longest).log1p() / self.longest.log1p()
        if self.horizon is None:
            return nn.functional.pad(gone[:, None], (0, CLOCK_SIZE - 1))
        left = (self.horizon - step).clamp(min=1)
        return torch.stack([gone, 2 / left, 2 - 2 * left / self.horizon], dim=-1)
