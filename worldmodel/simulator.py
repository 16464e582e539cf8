"""Batched, differentiable rollouts in the learned model. The caller decides if gradients flow."""

from typing import NamedTuple

import torch
from torch import Tensor

from worldmodel.dynamics.encoder import State
from worldmodel.dynamics.layout import Row
from worldmodel.dynamics.model import WorldModel
from worldmodel.dynamics.observation_head import Luck


class Imagined(NamedTuple):
    """One imagined step. The reward and the ending are expectations, which have no noise."""

    state: State
    """After a sampled next observation, given that the episode goes on."""
    reward: Tensor
    """[B]"""
    end: Tensor
    """[B] The probability that the episode ends here."""
    rewards: Tensor
    """[B, 2] The mean reward if it goes on, and if it ends."""
    shares: Tensor
    """[B, K] The probability of each prototype of the next observation."""
    drawn: Tensor
    """[B] The prototype that was sampled."""
    outcome: Tensor
    """[B] The mean of the reward's last term, if the episode ends here."""


class Simulator:
    def __init__(self, model: WorldModel) -> None:
        self.model = model

    def initial(self, n: int) -> State:
        """n empty histories."""
        return self.model.encoder.initial(n)

    def start(self, n: int, generator: torch.Generator | None = None) -> State:
        """n histories of one imagined first row each."""
        return self.model.encoder.observe(self.initial(n), *self.model.starts.draw(n, generator))

    def observe(self, state: State, action: Tensor, obs: Tensor) -> State:
        """Extend each history by an action [B] and the encoded real row [B, F] that followed."""
        encoder = self.model.encoder
        return encoder.observe(state, action, encoder.layout.expand(obs))

    def imagine(
        self,
        state: State,
        action: Tensor,
        replay: Tensor | None = None,
        generator: torch.Generator | None = None,
        luck: Luck | None = None,
    ) -> Imagined:
        """Extend each history by an action, as indices [B] or one-hot [B, A], and a sampled row.

        Context and exogenous columns are never predicted. They come from the encoded logged
        rows `replay` [B, F], or else keep their latest values. `luck` replaces the random draws.
        """
        encoder, dynamics = self.model.encoder, self.model.dynamics
        hidden, logits, reward_logits = dynamics(state, action)
        end, terms = dynamics.reward.end_chance(reward_logits), dynamics.reward.means(reward_logits)
        rewards = terms.sum(-1)
        shares = logits.softmax(-1)
        luck = luck or dynamics.observation.luck(len(end), generator)
        row, drawn = dynamics.observation.draw(hidden, shares, dynamics.own(state.known), luck)
        if (n_columns := encoder.layout.n_columns) > row.measured.shape[1]:
            held = Row(state.known, torch.ones(len(end), n_columns))
            given = held if replay is None else encoder.layout.expand(replay)
            row = Row(
                *(torch.cat([a, b[:, a.shape[1] :]], -1) for a, b in zip(row, given, strict=True))
            )
        after = encoder.observe(state, action, row)
        return Imagined(
            after,
            rewards[:, 0].lerp(rewards[:, 1], end),
            end,
            rewards,
            shares,
            drawn,
            terms[:, 1, -1],
        )
