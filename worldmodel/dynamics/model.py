"""The world model: an encoder, the heads that predict a step, and a copy of logged practice."""

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodel.dynamics.encoder import Encoder, State
from worldmodel.dynamics.layout import Layout
from worldmodel.dynamics.prototypes import find_prototypes
from worldmodel.dynamics.transition import Dynamics, Followed
from worldmodel.logs.episodes import UNKNOWN, Episodes
from worldmodel.logs.schema import Schema
from worldmodel.networks import Situation, mlp

ROWS_PER_PROTOTYPE = 50
ROWS_TO_CLUSTER = 200_000


class Sizes(BaseModel):
    """With the schema, all that is needed to build a model again."""

    width: int
    memory: int
    prototypes: int


class WorldModel(nn.Module):
    def __init__(self, schema: Schema, sizes: Sizes) -> None:
        super().__init__()
        self.schema, self.sizes = schema, sizes
        self.encoder = Encoder(schema, sizes.width, sizes.memory, sizes.prototypes)
        self.dynamics = Dynamics(schema, self.encoder.belief_size, sizes.width, sizes.prototypes)
        # Trained with the encoder, so that the belief keeps whatever drove the logged choices.
        self.practice = mlp(self.encoder.belief_size, sizes.width, schema.n_actions)

    @classmethod
    @torch.no_grad()
    def for_logs(cls, schema: Schema, train: Episodes, most: Sizes) -> "WorldModel":
        """An untrained model whose prototypes, ranges and base rates come from training logs."""
        layout = Layout(schema.observed)
        rows = layout.inputs(layout.filled(train))[torch.randperm(train.n_rows)[:ROWS_TO_CLUSTER]]
        wanted = min(most.prototypes, max(1, train.n_rows // ROWS_PER_PROTOTYPE))
        prototypes = find_prototypes(rows, wanted)

        model = cls(schema, most.model_copy(update={"prototypes": len(prototypes)}))
        model.encoder.longest.copy_(train.lengths.max())
        model.encoder.prototypes.rows.copy_(prototypes)
        model.dynamics.observation.adapt(prototypes, rows)
        model.dynamics.reward.adapt(train)
        counts = train.action[train.acted].bincount(minlength=schema.n_actions)
        weight, bias = model.practice[-1].parameters()
        weight.zero_()
        bias.copy_((counts + 0.01).log())
        return model

    def situation(self, state: State) -> Situation:
        return Situation(state.belief, state.cell, self.practice(state.belief).softmax(-1))

    def losses(self, episodes: Episodes) -> dict[str, Tensor]:
        """[N] each: the parts of the negative log-likelihood of the logs."""
        state = self.encoder(episodes)
        choice = F.cross_entropy(
            self.practice(state.belief), episodes.action, ignore_index=UNKNOWN, reduction="none"
        )
        predicted = self.dynamics(state, episodes.action)
        return self.dynamics.losses(state, predicted, Followed.of(episodes)) | {"practice": choice}
