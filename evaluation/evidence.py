"""Everything that the estimators need about held-out episodes, and nothing fitted on them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from evaluation.estimators import Trajectories
from evaluation.spans import Spans, StepWeights
from worldmodel.beliefs import Beliefs
from worldmodel.logs.episodes import Episodes
from worldmodel.networks import pick

FEWEST_FOLLOWERS = 5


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

    @property
    def episodes(self) -> Episodes:
        return self.logs.episodes

    @cached_property
    def spans(self) -> Spans:
        return Spans(self.episodes.lengths)

    @cached_property
    def value(self) -> Tensor:
        return (self.policy * self.q).sum(-1).double()

    @cached_property
    def logged_value(self) -> Tensor:
        return (self.logs.practice * self.logged_q).sum(-1).double()

    @cached_property
    def _gaps(self) -> Tensor:
        """[N] How many of the episode's actions are missing, up to and including this row."""
        return self.spans.cumsum((~self.episodes.acted).long())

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
        spans, running = self.spans, self.spans.step.bincount(self.followed.double())
        agreement = spans.cumsum(self._log_ratio.clamp(max=0))
        followers = StepWeights(spans, agreement.masked_fill(~self.followed, -torch.inf)).sizes()
        lost = (followers < FEWEST_FOLLOWERS) & (followers < running / 2)
        return int(lost.nonzero()[0]) if lost.any() else None

    def trajectories(self, handed_back: bool = False, limited: bool = True) -> Trajectories:
        """The policy's episodes. One that is cut, or meets a missing action, earns its value.

        With `handed_back`, logged practice takes over there and, if `limited`, where the logs
        stop following the policy. No gain then rests on the fitted values alone.
        """
        episodes, own = self.episodes, self.value[: self.episodes.n_rows]
        later = self.logged_value if handed_back else self.value
        counted, stops = self.followed, self._first_gap
        if handed_back and limited and (limit := self.steps_followed) is not None:
            stops = stops & (episodes.step <= limit) | counted & (episodes.step == limit)
            counted = counted & (episodes.step < limit)

        def each(followed: Tensor, at_stop: Tensor) -> Tensor:
            return torch.where(counted, followed, at_stop * stops)

        return Trajectories(
            log_ratio=self._log_ratio.masked_fill(~counted, 0),
            reward=each(self._with_remainder(later), later[: episodes.n_rows]),
            q=each(self.logs.logged(self.q).double(), own),
            v=each(own, own),
            discount=self.logs.discount,
            ragged=self.spans,
        )
