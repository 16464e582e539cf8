"""The policies to judge. Each gives its probabilities [N + E, A] at the points of some logs."""

from collections.abc import Callable

import torch
from torch import Tensor

from evaluation.rollout import imagined_returns
from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.model import WorldModel
from worldmodel.logs.schema import Schema
from worldmodel.networks import Situation, mlp
from worldmodel.training import adamw

Target = Callable[[Beliefs], Tensor]
NOTHING = {0, "no", "n", "f", "none", "off"}
MOST_CONSTANTS = 32


def learned(rule: Callable[[Situation], Tensor]) -> Target:
    return lambda logs: logs.apply(rule)


def given(probabilities: Tensor) -> Target:
    """A policy known only at the table's decisions [rows, A]. Practice follows a cut log."""
    return lambda logs: torch.cat(
        [probabilities[logs.episodes.source], logs.practice[logs.episodes.n_rows :]]
    )


def fixed(probabilities: Tensor) -> Target:
    """The same probabilities [A] everywhere."""
    return lambda logs: probabilities.expand_as(logs.practice)


def no_treatment(schema: Schema) -> int | None:
    """The action that is zero, false, no, none or off in every column, if there is one."""
    action = 0
    for column in schema.actions:
        values = [v.lower() if isinstance(v, str) else v for v in column.values]
        if not (found := [i for i, value in enumerate(values) if value in NOTHING]):
            return None
        action = action * len(values) + found[0]
    return action


def best_constant(model: WorldModel, logs: Beliefs, n: int = 400) -> int:
    """Of the commonest logged actions, the one that does best in the model if always taken."""
    counts = logs.episodes.action[logs.episodes.acted].bincount(minlength=model.schema.n_actions)
    candidates = counts.topk(min(MOST_CONSTANTS, int(counts.count_nonzero()))).indices
    action = candidates.repeat_interleave(n)
    returns = imagined_returns(model, lambda _, alive: action[alive], logs, len(action))
    return int(candidates[returns.view(-1, n).mean(1).argmax()])


def cloned(target: Target, logs: Beliefs, updates: int = 500) -> Callable[[Situation], Tensor]:
    """An imitation of a given policy, which can act in imagined situations too."""
    belief, wanted = logs.situation.belief, target(logs)
    network = mlp(belief.shape[1], 128, wanted.shape[1], layers=2)
    optimizer = adamw(network.parameters(), 3e-3, weight_decay=0.0)
    with torch.enable_grad():
        for rows in torch.randint(logs.episodes.n_rows, (updates, 256)):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(belief[rows]), wanted[rows]).backward()
            optimizer.step()
    return lambda at: network(at.belief).softmax(-1)
