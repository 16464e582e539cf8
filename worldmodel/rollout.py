"""The learned model's own opinion of a policy. It is shown, and never decides the verdict."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from worldmodel.beliefs import Beliefs
from worldmodel.devices import can_look
from worldmodel.draws import sample
from worldmodel.dynamics.encoder import State
from worldmodel.dynamics.model import WorldModel
from worldmodel.networks import Situation
from worldmodel.products import products
from worldmodel.simulator import Imagined, Simulator
from worldmodel.tuples import Batch, join, take

LONGEST = 2000
MANY = 4096
"""Rollouts enough to repay preparing for a new shape of product."""
UNWATCHED = 64
"""The steps that a device takes before the host asks it which rollouts have ended."""
Choose = Callable[[Situation, Tensor], Tensor]
"""From the rollouts' situations and indices to their probabilities [B, A]."""


class Visit(NamedTuple):
    """One step of B rollouts."""

    among: Tensor
    """[B] Their indices."""
    running: Tensor
    """[B] False for those that have ended, which a device carries on with for a while."""
    state: State
    at: Situation
    chances: Tensor
    action: Tensor
    step: Imagined

    def add_to(self, totals: Tensor, values: Tensor) -> None:
        """Add the running rollouts' values [B, ...] to their totals [n, ...]."""
        running = self.running.view(-1, *[1] * (values.ndim - 1))
        totals.index_add_(0, self.among, values.where(running, 0))


def spread_starts(logs: Beliefs, n: int) -> Tensor:
    """[n] First rows, from as many different episodes as there are."""
    episodes = logs.episodes
    return episodes.first_rows[torch.randperm(max(n, len(episodes)))[:n] % len(episodes)]


def whole_episode(model: WorldModel) -> int:
    """The steps after which an imagined episode is given up, if it has not ended."""
    longest = int(model.encoder.longest)
    return model.schema.horizon or (2 * longest if model.dynamics.reward.can_end else longest)


@torch.no_grad()
def visits(
    model: WorldModel,
    choose: Choose,
    logs: Beliefs,
    point: Tensor,
    most_steps: int,
    discount: float = 1.0,
    generator: torch.Generator | None = None,
) -> Iterator[Visit]:
    """Episodes in the model from these points of the logs [n], up to their step `most_steps`.

    Each also stops with chance 1 - discount, which has the mean of discounting and ends sooner.
    """
    episodes, simulator = logs.episodes, Simulator(model)
    at: Situation | None = take(logs.situation, point)
    state = take(logs.state, point)
    row = torch.cat([torch.arange(episodes.n_rows), episodes.last_rows])[point]
    among, running = torch.arange(len(point)), torch.ones(len(point), dtype=torch.bool)
    for taken in range(1, max(1, most_steps) + 1):
        row = row + ~episodes.is_last[row]
        with products(repeated=len(among) >= MANY):
            at = model.situation(state) if at is None else at
            action = sample(chances := choose(at, among), generator)
            step = simulator.imagine(state, action, episodes.obs[row], generator)
        yield Visit(among, running, state, at, chances, action, step)
        lasts = torch.rand(len(among), generator=generator) < discount * (1 - step.end)
        state, at, running = step.state, None, running & lasts & (step.state.step < most_steps)
        if can_look(running) or taken % UNWATCHED == 0:
            if not len(going := running.nonzero()[:, 0]):
                return
            state = take(state, going)
            among, running, row = among[going], running[going], row[going]


def while_running(parts: Iterable[tuple[Batch, Tensor]]) -> Batch:
    """Join a batch from each visit, given with its `running`."""
    batches, running = zip(*parts, strict=True)
    return take(join(*batches), torch.cat(running).nonzero()[:, 0])


def imagined_returns(model: WorldModel, choose: Choose, logs: Beliefs, row: Tensor) -> Tensor:
    """[n] Returns in the model from the logged first rows [n]."""
    total = torch.zeros(len(row))
    for visit in visits(model, choose, logs, row, model.schema.horizon or LONGEST, logs.discount):
        visit.add_to(total, visit.step.reward)
    return total
