"""Which annotations to ask for."""

import torch
from torch import Tensor

from evaluation.spans import Spans
from worldmodel.beliefs import Beliefs
from worldmodel.devices import seeded
from worldmodel.networks import pick


def log_need(logs: Beliefs, policy: Tensor, behaviour: Tensor) -> Tensor:
    """[N, A] The log of the variance that each action's importance weight adds at each decision.

    It depends on the history alone, not on the action then logged or on what followed.
    """
    episodes = logs.episodes
    policy = policy[: episodes.n_rows].double()
    ratio = pick(policy, episodes.action).log() - pick(behaviour, episodes.action).log()
    spans = Spans(episodes.lengths)
    before = spans.before(spans.cumsum(ratio.masked_fill(~episodes.acted, -torch.inf)), 0)
    reach = before + episodes.step * torch.tensor(logs.discount).log()
    # A logged propensity belongs to the logged action, and would give that action away.
    usual = behaviour if episodes.propensity is None else logs.practice[: episodes.n_rows].double()
    need = 2 * (reach[:, None] + policy.log()) + (1 / usual.clamp(1e-6, 1 - 1e-6) - 1).log()
    # Without ties, the requests are exactly the pairs above one threshold.
    jitter = torch.rand(need.shape, dtype=need.dtype, generator=seeded(0))
    return (need + 1e-3 * jitter).masked_fill(~episodes.acted[:, None], -torch.inf)


def most_needed(
    logs: Beliefs, need: Tensor, known: Tensor | None, count: int
) -> tuple[Tensor, Tensor]:
    """The decisions and actions [up to count] to annotate next, the most useful first."""
    episodes = logs.episodes
    need = need.scatter(1, episodes.action.clamp(min=0)[:, None], -torch.inf)
    if known is not None:
        need = need.masked_fill(known[episodes.source].isfinite(), -torch.inf)
    best = need.flatten().topk(min(count, int(need.isfinite().sum()))).indices
    return episodes.source[best // need.shape[1]], best % need.shape[1]
