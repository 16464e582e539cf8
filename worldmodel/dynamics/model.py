"""The world model: an encoder, the heads that predict a step, and a copy of logged practice."""

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodel.devices import seeded
from worldmodel.dynamics.cores import CoreName
from worldmodel.dynamics.encoder import Encoder, State
from worldmodel.dynamics.ensemble import Ensemble
from worldmodel.dynamics.layout import Layout
from worldmodel.dynamics.prototypes import find_prototypes
from worldmodel.dynamics.starts import Starts
from worldmodel.dynamics.transition import Dynamics, Followed
from worldmodel.guardian import Guard
from worldmodel.logs.batches import some_of
from worldmodel.logs.episodes import UNKNOWN, Episodes
from worldmodel.logs.rulebook import Review, Rulebook
from worldmodel.logs.schema import Schema
from worldmodel.networks import NEVER, Situation, mlp
from worldmodel.tuples import take

ROWS_PER_PROTOTYPE = 50
ROWS_TO_CLUSTER = 200_000
IRRELEVANT = 0.03


class Sizes(BaseModel):
    """With the schema, all that is needed to build a model again."""

    width: int
    memory: int
    prototypes: int
    core: CoreName = "gru"
    members: int = 0
    starts: int = 0


class WorldModel(nn.Module):
    closes: Tensor
    """[V, A] 1 where a slot, being 1, forbids an action."""

    def __init__(self, schema: Schema, sizes: Sizes) -> None:
        super().__init__()
        self.schema, self.sizes = schema, sizes
        self.encoder = Encoder(schema, sizes.width, sizes.memory, sizes.prototypes, sizes.core)
        self.dynamics = Dynamics(schema, self.encoder.belief_size, sizes.width, sizes.prototypes)
        # Trained with the encoder, so that the belief keeps whatever drove the logged choices.
        self.practice = mlp(self.encoder.belief_size, sizes.width, schema.n_actions)
        layout, n_slots = self.encoder.layout, self.dynamics.observation.layout.n_slots
        self.ensemble = Ensemble(schema, self.encoder.belief_size, n_slots, sizes.members)
        self.ensemble.requires_grad_(False)
        self.starts = Starts(schema, sizes.starts)
        closes = schema.needs[layout.column] * (layout.code == 0)[:, None]
        self.register_buffer("closes", closes, persistent=False)
        self.guard = Guard(Rulebook(schema, {}))
        """Set for a controller, and saved with it."""

    @classmethod
    @torch.no_grad()
    def for_logs(
        cls, schema: Schema, train: Episodes, most: Sizes, relevant: Tensor | None = None
    ) -> "WorldModel":
        """An untrained model whose prototypes, ranges and base rates come from training logs.

        Observed columns that are not `relevant` play no part in the prototypes, and little in
        the loss.
        """
        layout = Layout(schema.observed)
        relevant = torch.ones(layout.n_columns, dtype=torch.bool) if relevant is None else relevant
        rows = layout.inputs(layout.filled(some_of(train, ROWS_TO_CLUSTER)))
        counts_in = torch.cat([relevant[layout.column], relevant[layout.gaps]])
        wanted = min(most.prototypes, max(1, train.n_rows // ROWS_PER_PROTOTYPE))
        prototypes = find_prototypes(rows * counts_in, wanted) + rows.mean(0) * ~counts_in

        found = {"prototypes": len(prototypes), "starts": Starts.size_for(train)}
        model = cls(schema, most.model_copy(update=found))
        model.encoder.longest.copy_(train.lengths.max())
        model.encoder.prototypes.rows.copy_(prototypes)
        model.dynamics.observation.adapt(prototypes, rows)
        model.dynamics.observation.emphasis.masked_fill_(~relevant, IRRELEVANT)
        model.dynamics.reward.adapt(train)
        counts = train.action[train.acted].bincount(minlength=schema.n_actions)
        model.dynamics.action.adapt(counts)
        weight, bias = model.practice[-1].parameters()
        weight.zero_()
        bias.copy_((counts + 0.01).log())
        return model

    def cells_are_states(self, state: State) -> bool:
        """Whether most of these rows are their prototypes exactly, as in a discrete process.

        Otherwise a cell is an arbitrary slice of a smooth space, whose own value is mostly noise.
        """
        prototypes = self.encoder.prototypes
        some = take(state, torch.randperm(len(state.cell), generator=seeded(0))[:5000])
        rows = prototypes.layout.inputs(prototypes.layout.own(self.encoder.row(some)))
        # Columns in which the prototypes do not differ were left out of them.
        differ = (prototypes.rows != prototypes.rows[0]).any(0) | (len(prototypes.rows) == 1)
        return bool(((rows - prototypes.rows[some.cell]) * differ).abs().amax(-1).median() < 0.05)

    def allowed(self, state: State) -> Tensor:
        """[B, A] The actions that the masks leave open. Imagined masks never close them all."""
        if not self.schema.allowed:
            return torch.ones(state.known.shape[0], self.closes.shape[1], dtype=torch.bool)
        closed = (state.known.detach() @ self.closes).round()
        return closed == closed.amin(-1, keepdim=True)

    def lawful(self, state: State) -> Tensor:
        """[B, A] Of those, the ones that the hard rules leave in imagined histories."""
        rulebook, allowed = self.guard.rulebook, self.allowed(state)
        if not rulebook.rules:
            return allowed
        latest = rulebook.decode(self.encoder.latest(state))
        return rulebook.lawful(latest, rulebook.choices[state.action], allowed)

    def _choices(self, state: State) -> Tensor:
        """[B, A] Logged practice's logits. None is so low that its probability rounds to zero."""
        logits = self.practice(state.belief)
        if not self.schema.allowed:
            return logits.clamp(min=logits.detach().amax(-1, keepdim=True) - 60)
        closed = ~self.allowed(state)
        top = logits.detach().masked_fill(closed, NEVER).amax(-1, keepdim=True)
        return logits.clamp(min=top - 60).masked_fill(closed, NEVER)

    def situation(self, state: State, review: Review | None = None) -> Situation:
        """Real histories come with a `review` of their raw values. Imagined ones have no other."""
        at = Situation.unguarded(state.belief, state.cell, self._choices(state).softmax(-1))
        rulebook, guardian = self.guard
        if rulebook.rules:
            lawful = review.lawful if review else None
            at = at._replace(lawful=self.lawful(state) if lawful is None else lawful)
        if guardian is None:
            return at
        familiar = review.familiar[:, None] if review else True
        return at._replace(supported=guardian(state.known) & familiar)

    def losses(self, episodes: Episodes) -> dict[str, Tensor]:
        """[N] each: the parts of the negative log-likelihood of the logs."""
        state = self.encoder(episodes)
        choice = F.cross_entropy(
            self._choices(state), episodes.action, ignore_index=UNKNOWN, reduction="none"
        )
        predicted = self.dynamics(state, episodes.action)
        return self.dynamics.losses(state, predicted, Followed.of(episodes)) | {"practice": choice}
