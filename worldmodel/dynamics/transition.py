"""From a belief and an action to the next observation, the reward and the ending."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodel.dynamics.encoder import State
from worldmodel.dynamics.layout import ActionEmbedding, rows_of
from worldmodel.dynamics.observation_head import ObservationHead
from worldmodel.dynamics.reward_head import RewardHead, RewardLogits
from worldmodel.logs.episodes import Episodes
from worldmodel.logs.schema import Schema
from worldmodel.memo import Memo


class Prediction(NamedTuple):
    hidden: Tensor
    """[B, width]"""
    prototypes: Tensor
    """[B, K] Logits of the next observation's prototype."""
    reward: RewardLogits


class Followed(NamedTuple):
    """What really followed B logged situations."""

    action: Tensor
    reward: Tensor
    ends: Tensor
    next_obs: Tensor
    has_next: Tensor

    @classmethod
    def of(cls, episodes: Episodes) -> "Followed":
        e = episodes
        return cls(e.action, e.reward, e.ends, e.next_obs, e.has_next)


class Dynamics(nn.Module):
    """The prediction heads. Fine-tuning changes these, and never the encoder.

    `tilt` holds one number for each cell and action, which reweights that step's results towards
    those of high or low `worth`. It stays zero until fine-tuning says what results are worth.
    """

    worth: Tensor
    """[K] The discounted value of arriving in each cell."""

    def __init__(self, schema: Schema, belief_size: int, width: int, n_prototypes: int) -> None:
        super().__init__()
        self.read = nn.Linear(belief_size, 2 * width)
        self.action = ActionEmbedding(schema, 4 * width)
        self.join = nn.Linear(2 * width, width)
        self.observation = ObservationHead(schema.observed, width, n_prototypes)
        self.reward = RewardHead(width, len(schema.reward_terms))
        self.tilt = nn.Parameter(torch.zeros(n_prototypes, schema.n_actions), requires_grad=False)
        self.register_buffer("worth", torch.zeros(n_prototypes))
        self.is_tilted = Memo[bool]()

    def forward(self, state: State, action: Tensor) -> Prediction:
        """For actions as indices [B] or one-hot rows [B, A], which scale and shift the belief."""
        scales, shifts = self.action.table().chunk(2, dim=-1)
        scale, shift = rows_of(1 + scales, action), rows_of(shifts.contiguous(), action)
        hidden = F.silu(self.join(F.silu(torch.addcmul(shift, self.read(state.belief), scale))))
        prototypes, reward = self.observation.logits(hidden), self.reward(hidden)
        if self.is_tilted(lambda: self.tilt.requires_grad or bool(self.tilt.any()), self.tilt):
            if action.is_floating_point():
                amount = (self.tilt[state.cell] * action).sum(-1)
            else:
                amount = self.tilt[state.cell, action.clamp(min=0)]
            prototypes = torch.addr(prototypes, amount, self.worth - self.worth.mean())
            reward = self.reward.tilt(reward, amount, self.worth[state.cell])
        return Prediction(hidden, prototypes, reward)

    def own(self, known: Tensor) -> Tensor:
        """The slots of the predicted columns."""
        return known[:, : self.observation.layout.n_slots]

    def losses(self, state: State, predicted: Prediction, real: Followed) -> dict[str, Tensor]:
        """[B] each: the negative log-likelihood of what followed each recorded action."""
        layout = self.observation.layout
        row = layout.expand(real.next_obs[:, : layout.n_columns])
        known = self.own(state.known)
        following = self.observation.loss(predicted.hidden, predicted.prototypes, known, row)
        ending, reward = self.reward.loss(predicted.reward, real.reward, real.ends)
        goes_on = real.has_next & ~real.ends
        losses = {"observation": following * goes_on, "ending": ending, "reward": reward}
        return {name: loss * (real.action >= 0) for name, loss in losses.items()}
