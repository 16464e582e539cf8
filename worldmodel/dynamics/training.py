"""The `fit-model` stage: maximum likelihood on the logged episodes."""

import copy
import math

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from worldmodel.dynamics.cores import CoreName, shrink
from worldmodel.dynamics.model import Sizes, WorldModel
from worldmodel.logs.batches import Shuffled, in_order, some_of
from worldmodel.logs.episodes import Episodes
from worldmodel.logs.pieces import in_pieces
from worldmodel.logs.schema import Schema
from worldmodel.training import Metrics, Stage, follow, require_finite

AVERAGING_RATE, VALIDATION_ROWS = 0.03, 40_000
PATIENCE = 5
"""Training stops after this many validations in a row without a new best."""


class FitModel(Stage):
    """Fit the world model, and keep the running average of weights that validates best.

    Args:
        width: Size of the belief. Hidden layers are up to twice as wide.
        memory: Size of the recurrent state.
        core: The recurrent core: `gru`, `lstm`, `ssm` or `none`.
        init_scale: Multiplies the core's initial weights.
        members: Size of the ensemble that measures uncertainty.
        prototypes: The most prototype rows in the next observation's mixture.
        batch_rows: The most rows in a batch. Small logs get smaller batches.
        learning_rate: Peak learning rate of AdamW.
        weight_decay: Weight decay of AdamW.
        outcome_weight: Weight of the reward and the ending against the next observation.
    """

    EPOCHS = 12
    relevant: Tensor | None = None
    """[observed columns] Those to spend the model on, if not all."""
    archive: tuple[Episodes, Tensor] | None = None
    """If `prepare` gets only a sample: all the episodes, and which of them are for training."""

    def __init__(
        self,
        width: PositiveInt = 128,
        memory: PositiveInt = 64,
        prototypes: PositiveInt = 1024,
        batch_rows: PositiveInt = 1024,
        learning_rate: PositiveFloat = 4e-3,
        weight_decay: NonNegativeFloat = 0.1,
        outcome_weight: PositiveFloat = 4.0,
        core: CoreName = "gru",
        init_scale: PositiveFloat = 0.1,
        members: NonNegativeInt = 5,
    ) -> None:
        super().__init__(learning_rate, weight_decay)
        self.sizes = Sizes(
            width=width, memory=memory, prototypes=prototypes, core=core, members=members
        )
        self.batch_rows, self.init_scale = batch_rows, init_scale
        self.weights = {"reward": outcome_weight, "ending": outcome_weight}
        self.best_loss, self.since_best = math.inf, 0
        self.best_weights: dict[str, Tensor] = {}

    def prepare(self, schema: Schema, train: Episodes, validation: Episodes) -> None:
        self.learner = WorldModel.for_logs(schema, train, self.sizes, self.relevant)
        shrink(self.learner.encoder.core, self.init_scale)
        # The average is free of the noise of single updates, so an early stop loses little.
        self.model = copy.deepcopy(self.learner).eval().requires_grad_(False)
        self.validation = some_of(validation, VALIDATION_ROWS)
        rows = min(self.batch_rows, max(256, train.n_rows // 64))
        whole = self.archive or (train, torch.arange(len(train)))
        source, among = in_pieces(*whole, self.learner.encoder.layout.gaps)
        self.batches = Shuffled(source, self.share_of(rows), exact=True, among=self.shard(among))
        self.updates_per_epoch = min(125, 10 + math.ceil(5 * train.n_rows / rows))

    def loss(self) -> tuple[Tensor, Metrics]:
        losses = self.learner.losses(next(self.batches))
        parts = {name: loss.mean() for name, loss in losses.items()}
        return self._total(parts), parts

    def on_train_batch_end(self, *_: object) -> None:
        follow(self.model, self.learner, max(AVERAGING_RATE, 3 / (self.global_step + 2)))

    @torch.no_grad()
    def validate(self) -> Metrics:
        chunks = [self.model.losses(chunk) for chunk in in_order(self.validation)]
        parts = {name: torch.cat([chunk[name] for chunk in chunks]).mean() for name in chunks[0]}
        loss = self._total(parts)
        require_finite([loss], "The validation loss")
        self.since_best += 1
        if loss < self.best_loss:
            self.best_loss, self.since_best = float(loss), 0
            self.best_weights = copy.deepcopy(self.model.state_dict())
        self.trainer.should_stop |= self.trainer.strategy.broadcast(self.since_best >= PATIENCE)
        return parts | {"loss": loss}

    def on_train_end(self) -> None:
        super().on_train_end()
        self.validate_last()
        self.model.load_state_dict(self.best_weights)

    def _total(self, parts: Metrics) -> Tensor:
        return torch.stack([self.weights.get(name, 1) * v for name, v in parts.items()]).sum()
