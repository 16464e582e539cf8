"""The policies to judge. Each gives its probabilities [N + E, A] at the points of some logs."""

from collections.abc import Callable

import torch
from torch import Tensor

from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.model import WorldModel
from worldmodel.logs.schema import Schema
from worldmodel.networks import Situation, mlp, only_allowed
from worldmodel.rollout import imagined_returns, spread_starts
from worldmodel.training import minimise

Target = Callable[[Beliefs], Tensor]
MOST_CONSTANTS = 32


def learned(rule: Callable[[Situation], Tensor]) -> Target:
    return lambda logs: logs.apply(rule)


def given(probabilities: Tensor) -> Target:
    """A policy known only at the table's decisions [rows, A]. Practice follows a cut log."""
    return lambda logs: torch.cat(
        [probabilities[logs.episodes.source], logs.practice[logs.episodes.n_rows :]]
    )


def fixed(probabilities: Tensor) -> Target:
    """The same probabilities [A] everywhere. Practice stands in for a forbidden action."""
    return lambda logs: only_allowed(probabilities, logs.practice)


def no_treatment(schema: Schema) -> int | None:
    """The action that is zero, false, no, none or off in every column, if there is one."""
    action = 0
    for column in schema.actions:
        if column.nothing is None:
            return None
        action = action * len(column.values) + column.nothing
    return action


def best_constant(model: WorldModel, logs: Beliefs, n: int = 400) -> int:
    """Of the commonest logged actions, the one that does best in the model if always taken."""
    counts = logs.episodes.action[logs.episodes.acted].bincount(minlength=model.schema.n_actions)
    candidates = counts.topk(min(MOST_CONSTANTS, int(counts.count_nonzero()))).indices
    action = candidates.repeat_interleave(n)
    each = torch.eye(model.schema.n_actions)

    def choose(at: Situation, among: Tensor) -> Tensor:
        return only_allowed(each[action[among]], at.practice)

    returns = imagined_returns(model, choose, logs, spread_starts(logs, n).repeat(len(candidates)))
    return int(candidates[returns.view(-1, n).mean(1).argmax()])


def cloned(target: Target, logs: Beliefs, updates: int = 500) -> Callable[[Situation], Tensor]:
    """An imitation of a given policy, which can act in imagined situations too."""
    belief, wanted = logs.situation.belief, target(logs)
    network = mlp(belief.shape[1], 128, wanted.shape[1], layers=2)

    def loss(rows: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(network(belief[rows]), wanted[rows])

    minimise(loss, torch.randint(logs.episodes.n_rows, (updates, 256)).unbind(), network, 3e-3, 0.0)
    return lambda at: only_allowed(network(at.belief).softmax(-1), at.practice)
