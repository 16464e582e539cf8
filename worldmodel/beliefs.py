"""Logs as the frozen encoder sees them. Computed once a split, and read by every later head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from worldmodel.dynamics.encoder import State
from worldmodel.dynamics.model import WorldModel
from worldmodel.logs.batches import CHUNK_ROWS, in_order
from worldmodel.logs.episodes import Episodes
from worldmodel.logs.rulebook import Review
from worldmodel.networks import Situation, pick
from worldmodel.simulator import Simulator
from worldmodel.tuples import combine, put, take


@dataclass(frozen=True)
class Beliefs:
    """The N decisions within the horizon.

    Functions of the belief are computed at N + E points: every row, then the belief that
    follows each episode's last row. `following` says which point comes after each row.
    """

    episodes: Episodes
    state: State
    """At the N + E points."""
    situation: Situation
    """At the N + E points."""
    reward: Tensor
    """[N] The logged reward, with the model's mean in place of each missing term."""
    goes_on: Tensor
    """[N] False where the episode ends or the horizon is reached: nothing later counts."""
    discount: float

    @classmethod
    @torch.no_grad()
    def of(cls, model: WorldModel, episodes: Episodes, discount: float) -> "Beliefs":
        horizon = model.schema.horizon
        episodes = episodes.within(horizon)
        n, size = episodes.n_rows, episodes.n_rows + len(episodes)

        def empty(part: Tensor) -> Tensor:
            return part.new_empty(size, *part.shape[1:])

        # Filled in place, since joining the chunks would hold each twice.
        none = model.encoder.initial(0)
        state, at = combine(empty, none), combine(empty, model.situation(none))
        situation, rewards = at._replace(belief=state.belief, cell=state.cell), []
        starts = [0, n]
        for chunk in in_order(episodes):
            rows, finals, reward, review = _encode(model, chunk)
            for i, (own, found) in enumerate([(rows, review), (finals, None)]):
                place = slice(starts[i], starts[i] + len(own.step))
                parts = *own, *model.situation(own, found)
                for whole, part in zip((*state, *situation), parts, strict=True):
                    whole[place] = part
                starts[i] = place.stop
            rewards.append(reward)
        goes_on = ~episodes.ends & (episodes.step + 1 < (horizon or torch.inf))
        return cls(episodes, state, situation, torch.cat(rewards), goes_on, discount)

    @property
    def practice(self) -> Tensor:
        """[N + E, A] The model's copy of logged practice."""
        return self.situation.practice

    @cached_property
    def following(self) -> Tensor:
        episodes = self.episodes
        n = episodes.n_rows
        return torch.where(episodes.is_last, n + episodes.episode, torch.arange(n) + 1)

    @cached_property
    def propensity(self) -> Tensor:
        """[N] The probability of the logged action: as logged, or else from the model."""
        logged = self.episodes.propensity
        return self.logged(self.practice) if logged is None else logged.float()

    @cached_property
    def typical_value(self) -> float:
        """The one value that best satisfies the Bellman equation at every row, cut logs too."""
        stopping = 1 - self.discount * self.goes_on.double().mean()
        return float(self.reward.mean() / stopping)

    @cached_property
    def _returns(self) -> Tensor:
        """[E] Of the logged steps."""
        return self.episodes.accumulate(self.reward, self.discount)[self.episodes.first_rows]

    @cached_property
    def scale(self) -> float:
        """The standard deviation of the return: the natural unit of value."""
        spread = self._returns.std(correction=0)
        return float(max(spread, self.reward.std(correction=0))) or 1.0

    @cached_property
    def robust_scale(self) -> float:
        """The same from the mean absolute deviation, if a few extreme returns inflate `scale`."""
        deviation = 1.25 * float((self._returns - self._returns.median()).abs().mean())
        return min(self.scale, max(deviation, self.scale / 4))

    def paying(self, cost: int, filled: Tensor) -> "Beliefs":
        """The same logs with a cost as their undiscounted reward. `filled` [N, C] has no gaps."""
        assert self.episodes.cost is not None
        episodes = replace(self.episodes, reward=self.episodes.cost[:, [cost]])
        return replace(self, episodes=episodes, reward=filled[:, cost], discount=1.0)

    def part(self, index: Tensor) -> tuple["Beliefs", Tensor]:
        """Some of the episodes, without their states, and where their points are among these."""
        episodes = self.episodes.numbered().select(index)
        rows, state = episodes.source, take(self.state, index[:0])
        points = torch.cat([rows, self.episodes.n_rows + index])
        own = state, take(self.situation, points), self.reward[rows], self.goes_on[rows]
        return Beliefs(episodes, *own, self.discount), points

    def apply(self, head: Callable[[Situation], Tensor]) -> Tensor:
        """A head's output at every point, in chunks that bound its memory."""
        chunks = zip(*(part.split(CHUNK_ROWS) for part in self.situation), strict=True)
        return torch.cat([head(Situation(*chunk)) for chunk in chunks])

    def logged(self, values: Tensor) -> Tensor:
        """[N + E, A] to [N]: the entry of each row's logged action."""
        return pick(values[: self.episodes.n_rows], self.episodes.action)

    def targets(self, q: Tensor, policy: Tensor, trace: float) -> Tensor:
        """[N] Retrace targets (Munos et al., 2016) for the logged actions' Q under a policy.

        q and policy are [N + E, A]. With trace 0 they are the reward plus the next value;
        a longer trace uses later logged rewards for as long as the policy would have followed.
        """
        episodes, taken = self.episodes, self.logged(q)
        next_value = (policy * q).sum(-1)[self.following]
        error = (self.reward + self.discount * self.goes_on * next_value - taken) * episodes.acted
        follows = (self.logged(policy) / self.propensity.clamp(min=1e-8)).clamp(max=1)
        carry = self.discount * trace * (follows * episodes.acted).roll(-1)
        return taken + episodes.accumulate(error, carry)


def _encode(model: WorldModel, episodes: Episodes) -> tuple[State, State, Tensor, Review | None]:
    """The state at each row, the state after each last row, the completed rewards, the review."""
    simulator, state = Simulator(model), model.encoder(episodes)
    last = episodes.last_rows
    before, action = take(state, last), episodes.action[last]
    # A log that is cut without a next observation is continued by the model. Dropping the row
    # would keep only the last steps that ended, and overstate how often episodes end.
    final = simulator.imagine(before, action, episodes.obs[last]).state
    seen = episodes.has_final.nonzero()[:, 0]
    final = put(final, seen, take(simulator.observe(before, action, episodes.final_obs), seen))

    reward = episodes.reward
    if reward.isnan().any():
        terms = model.dynamics.reward.means(model.dynamics(state, episodes.action).reward)
        guess = torch.where(episodes.ends[:, None], terms[:, 1], terms[:, 0])
        reward = torch.where(reward.isnan(), guess, reward)
    review = None if episodes.familiar is None else Review(episodes.lawful, episodes.familiar)
    return state, final, reward.sum(-1), review
