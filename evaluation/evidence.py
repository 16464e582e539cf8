"""Everything that the estimators need about held-out episodes, and nothing fitted on them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from evaluation import counterfactual
from evaluation.estimators import Trajectories, effective_size
from worldmodel.beliefs import Beliefs
from worldmodel.errors import InputError
from worldmodel.logs.episodes import Episodes
from worldmodel.networks import pick

FEWEST_FOLLOWERS = 5
MOST_CELLS = 30_000_000
"""Episodes times the longest episode's steps. The estimators work on padded tensors."""


def refuse_if_too_ragged(episodes: Episodes) -> None:
    longest = int(episodes.lengths.max())
    if len(episodes) * longest > MOST_CELLS:
        raise InputError(
            f"The test split has {len(episodes):,} episodes and its longest has {longest:,} steps. "
            f"Evaluation takes at most {MOST_CELLS:,} for their product: set a data.horizon."
        )


@dataclass(frozen=True)
class Evidence:
    """Probabilities and values are [N + E, A], at the points of `logs`."""

    logs: Beliefs
    policy: Tensor
    behaviour: Tensor
    """[N, A]"""
    q: Tensor
    """Of the policy."""
    logged_q: Tensor
    """Of logged practice."""
    annotations_follow_logged: bool = True

    @property
    def episodes(self) -> Episodes:
        return self.logs.episodes

    @cached_property
    def value(self) -> Tensor:
        return (self.policy * self.q).sum(-1).double()

    @cached_property
    def logged_value(self) -> Tensor:
        return (self.logs.practice * self.logged_q).sum(-1).double()

    @cached_property
    def _gaps(self) -> Tensor:
        """[N] How many of the episode's actions are missing, up to and including this row."""
        missing = ~self.episodes.acted
        so_far = missing.cumsum(0)
        return so_far - (so_far - missing.long())[self.episodes.first_rows][self.episodes.episode]

    @cached_property
    def followed(self) -> Tensor:
        """[N] The rows before an episode's first missing action."""
        return self._gaps == 0

    @cached_property
    def _first_gap(self) -> Tensor:
        return (self._gaps == 1) & ~self.episodes.acted

    @cached_property
    def _censored(self) -> Tensor:
        return self.episodes.is_last & self.logs.goes_on

    @property
    def cut_share(self) -> float:
        """The share of episodes whose remaining value has to be estimated."""
        return float((self._first_gap | self._censored & self.followed).sum() / len(self.episodes))

    def _with_remainder(self, value: Tensor) -> Tensor:
        """[N] Rewards, where a censored episode's last also earns what would have followed."""
        logs = self.logs
        return logs.reward + logs.discount * self._censored * value[logs.following]

    @cached_property
    def logged_returns(self) -> Tensor:
        """[E] The return of logged practice in each episode."""
        episodes = self.episodes
        reward = self._with_remainder(self.logged_value)
        return episodes.total(self.logs.discount ** episodes.step.double() * reward)

    @cached_property
    def _log_ratio(self) -> Tensor:
        chances = self.logs.logged(self.policy).double(), pick(self.behaviour, self.episodes.action)
        return torch.where(self.followed, chances[0].log() - chances[1].log(), 0.0)

    @cached_property
    def steps_followed(self) -> int | None:
        """The first step by which almost every running episode has left the policy, if any.

        Ratios are capped at 1 for this count, so that one large weight does not hide the rest.
        """
        running = self.episodes.pad(self.followed, False)
        agreement = self.episodes.pad(self._log_ratio.clamp(max=0)).cumsum(1)
        followers = effective_size(agreement.masked_fill(~running, -torch.inf).softmax(0))
        lost = (followers < FEWEST_FOLLOWERS) & (followers < running.sum(0) / 2)
        return int(lost.nonzero()[0]) if lost.any() else None

    def trajectories(self, handed_back: bool = False) -> Trajectories:
        """The policy's episodes. One that is cut, or meets a missing action, earns its value.

        With `handed_back`, logged practice takes over there, and also where the logs stop
        following the policy. No gain then rests on the fitted values alone.
        """
        episodes, own = self.episodes, self.value[: self.episodes.n_rows]
        later = self.logged_value if handed_back else self.value
        counted, stops = self.followed, self._first_gap
        if handed_back and (limit := self.steps_followed) is not None:
            stops = stops & (episodes.step <= limit) | counted & (episodes.step == limit)
            counted = counted & (episodes.step < limit)

        def pad(followed: Tensor, at_stop: Tensor) -> Tensor:
            return episodes.pad(torch.where(counted, followed, at_stop * stops))

        return Trajectories(
            log_ratio=episodes.pad(self._log_ratio.masked_fill(~counted, 0)),
            reward=pad(self._with_remainder(later), later[: episodes.n_rows]),
            q=pad(self.logs.logged(self.q).double(), own),
            v=pad(own, own),
            discount=self.logs.discount,
        )

    def counterfactual(self, x: Trajectories) -> tuple[Tensor, Tensor]:
        """[E] each: the C-PDIS return and weight of each of the policy's episodes `x`."""
        episodes, n = self.episodes, self.episodes.n_rows
        ratio, annotated, mass = x.log_ratio.exp(), *[torch.zeros_like(x.reward)] * 2
        if episodes.annotations is not None:
            notes, action = episodes.annotations.double(), episodes.action.clamp(min=0)
            if self.annotations_follow_logged:
                notes = notes + (self.q - self.logged_q)[:n]
            shares = counterfactual.equal_shares(action, notes)
            # Each early step is a kind of its own. Later ones are too few, and are pooled.
            kind = torch.where(episodes.step < 8, episodes.step, 5 + episodes.step.log2().long())
            kind = kind.masked_fill(~self.followed, -1)
            augmented = counterfactual.augmented_behaviour(self.behaviour, action, shares, kind)
            given = self.policy[:n].double(), augmented, shares, action
            own, total = counterfactual.step_terms(*given, notes)
            _, weight = counterfactual.step_terms(*given, notes.isfinite().double())
            ratio, annotated, mass = (
                episodes.pad(torch.where(self.followed, part, fill), fill)
                for part, fill in ((own, 1.0), (total, 0.0), (weight, 0.0))
            )
        returns = counterfactual.c_pdis_returns(ratio, x.reward, annotated, x.discount)
        return returns, counterfactual.c_pdis_weights(ratio, mass)
