"""The world model: what follows an action, and what logged practice does."""

from itertools import compress
from typing import NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from worldmodel.continuous.memory import History, Memory, Reach
from worldmodel.continuous.payoffs import Formulas
from worldmodel.continuous.recording import Recording
from worldmodel.continuous.regressor import Regressor
from worldmodel.draws import sample
from worldmodel.logs.schema import Schema

FARTHEST = 50.0
"""Standard deviations at which an imagined value stops, so that no rollout overflows."""
STARTS = 128


class Sizes(BaseModel):
    """With the schema, all that is needed to build a model again."""

    reach: Reach
    width: int
    members: int
    exact: list[bool]
    """For each reward term: whether it is computed from the columns, and not predicted."""
    can_end: bool


class Step(NamedTuple):
    """One imagined step of B histories."""

    history: History
    inputs: Tensor
    """[B, F] The features once the action is applied."""
    following: Tensor
    """[B, V] The next row's slots, as if all were measured."""
    guessed: Tensor
    """[B, terms + 1] The predicted reward terms, then the logit of ending."""


class ContinuousModel(nn.Module):
    """Each step's noise is fresh: what a disturbance will go on to do is read from the history.

    Trained on one-step errors, such a model stays unbiased under feedback (Forssell and Ljung,
    1999). Fitting free runs to logged actions would teach it the inverse of the controller.
    """

    mixing: Tensor
    """[n, n] Correlates the noise of the observed numbers."""
    numbers: Tensor
    codes: Tensor
    """The observed slots of each kind."""

    def __init__(self, schema: Schema, sizes: Sizes) -> None:
        super().__init__()
        self.schema, self.sizes, self.memory = schema, sizes, Memory(schema, sizes.reach)
        layout, size, n_seen = self.memory.layout, self.memory.size, self.memory.widths[0]
        is_code = layout.code[:n_seen] >= 0
        self.register_buffer("numbers", (~is_code).nonzero()[:, 0], persistent=False)
        self.register_buffer("codes", is_code.nonzero()[:, 0], persistent=False)
        self.n_codes = [f.n_codes for f in schema.observed if f.n_codes]
        self.predicted = ~torch.tensor(sizes.exact)
        self.has_outcome = schema.reward_terms[-1] == "outcome" and not sizes.exact[-1]
        self.formulas = Formulas(schema, self.memory, [*compress(schema.reward_terms, sizes.exact)])
        n_numbers, n_levers = len(self.numbers) + int(self.predicted.sum()), len(schema.levers)
        self.dynamics = Regressor(size, n_numbers, 1 + len(self.codes), sizes.width, sizes.members)
        self.practice = Regressor(size, n_levers, self.memory.n_controls - n_levers, sizes.width, 1)
        self.register_buffer("mixing", torch.eye(len(self.numbers)))
        for name, part in self.memory.initial(STARTS)._asdict().items():
            self.register_buffer(f"start_{name}", part)

    @property
    def warm_up(self) -> int:
        """The first steps of a series, whose lags reach back before the logs."""
        return self.sizes.reach.input_lags if self.schema.series else 0

    @property
    def starts(self) -> History:
        """Some training histories from which value is counted."""
        return History(*(self.get_buffer(f"start_{name}") for name in History._fields))

    def starts_in(self, logs: Recording) -> Tensor:
        return logs.starts(self.schema.series, self.sizes.reach.longest, self.warm_up)

    def examples(self, logs: Recording, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The dynamics' inputs and targets at these rows: changes, reward terms, ending, codes."""
        history = History(*(part[rows] for part in logs.history))
        following, ends = logs.following[rows], logs.ends[rows, None]
        terms = logs.reward[rows][:, self.predicted]
        if self.has_outcome:
            terms[:, -1:].masked_fill_(~ends, torch.nan)
        change = following[:, self.numbers] - history.seen[:, self.numbers, 0]
        targets = torch.cat([change, terms, ends, following[:, self.codes]], -1)
        return self.memory.features(self.memory.applied(history, logs.control[rows])), targets

    def imagine(
        self,
        history: History,
        control: Tensor,
        replay: History,
        luck: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Step:
        """Extend histories [M * B] by an action. Member m takes the m-th B of them.

        Exogenous columns, and which columns are measured, come from the next logged histories
        `replay`. With standard normal `luck` [M * B, n] the step is sampled, and else is the mean.
        """
        memory, n, applied = self.memory, len(self.numbers), self.memory.applied(history, control)
        inputs = memory.features(applied)
        guess = self.dynamics(inputs.unflatten(0, (self.sizes.members, -1)))
        mean, last, now = guess.mean.flatten(0, 1), self.dynamics.numbers + 1, history.seen[..., 0]
        change = mean[:, :n]
        if luck is not None:
            change = torch.addcmul(change, guess.noise.flatten(0, 1)[:, :n], luck @ self.mixing)
        if self.n_codes:
            drawn = [
                _draw(logits, luck is not None, generator)
                for logits in mean[:, last:].split(self.n_codes, -1)
            ]
            after = torch.cat([now[:, self.numbers] + change, *drawn], -1)
            after = after[:, torch.cat([self.numbers, self.codes]).argsort()]
        else:
            after = now + change
        seen = after = after.clamp(-FARTHEST, FARTHEST)
        if history.age.shape[1]:
            stale = memory.layout.marked(replay.age == 0) == 0
            seen = torch.where(stale[:, memory.layout.column[: now.shape[1]]], now, after)
        next_history = replay._replace(
            seen=memory.outputs(history.seen, seen),
            controls=applied.controls,
            step=history.step + 1,
        )
        following = torch.cat([after, replay.context, replay.given[..., 0]], -1)
        return Step(next_history, inputs, following, mean[:, n:last])

    def terms(self, guessed: Tensor, end: Tensor, *sources: Tensor) -> Tensor:
        """[..., K] The reward's terms, given the chance of ending. `sources` are for `Formulas`."""
        terms = guessed[..., :-1]
        if self.has_outcome:
            terms = torch.cat([terms[..., :-1], terms[..., -1:] * end[..., None]], -1)
        order = self.predicted.long().argsort(stable=True).argsort()
        return torch.cat([self.formulas(*sources), terms], -1)[..., order]

    def payoff(self, guessed: Tensor, *sources: Tensor) -> tuple[Tensor, Tensor]:
        """The mean reward of steps, and their chance of ending."""
        end = guessed[..., -1].sigmoid() * self.sizes.can_end
        return self.terms(guessed, end, *sources).sum(-1), end


def _draw(logits: Tensor, at_random: bool, generator: torch.Generator | None) -> Tensor:
    """A one-hot category with the gradient of its probabilities, or those themselves."""
    chances = logits.sigmoid()
    chances = chances / chances.sum(-1, keepdim=True)
    if not at_random:
        return chances
    drawn = nn.functional.one_hot(sample(chances, generator), logits.shape[-1])
    return drawn + (chances - chances.detach())
