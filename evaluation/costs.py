"""What each action is expected to cost at once, learned on the frozen beliefs."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from worldmodel.beliefs import Beliefs
from worldmodel.networks import Situation, mlp, zeroed
from worldmodel.training import minimise
from worldmodel.tuples import take

WIDTH, BATCH_ROWS, MOST_UPDATES = 64, 512, 1000


class CostModel(nn.Module):
    """[B, C, A] Each mean is a fraction of its cost's logged range, as a reward's is.

    It starts from each action's own mean, so a cost that the action fixes is exact.
    """

    @torch.no_grad()
    def __init__(self, train: Beliefs) -> None:
        super().__init__()
        episodes, n_actions = train.episodes, train.practice.shape[1]
        assert episodes.cost is not None
        rows = episodes.acted.nonzero()[:, 0]
        cost, action = episodes.cost[rows], episodes.action[rows]
        known = cost.isfinite()
        self.low = cost.nan_to_num(torch.inf).amin(0).nan_to_num(posinf=0)
        self.span = (cost.nan_to_num(-torch.inf).amax(0) - self.low).clamp(min=0)
        fraction = ((cost - self.low) / self.span).nan_to_num()
        total, count = (
            torch.zeros(n_actions, cost.shape[1]).index_add(0, action, part)
            for part in (fraction, known.float())
        )
        overall = total.sum(0) / count.sum(0).clamp(min=1)
        self.usual = torch.where(count > 0, total / count, overall).logit(1e-6).T
        self.body = mlp(train.situation.belief.shape[1], WIDTH, WIDTH)
        self.output = zeroed(nn.Linear(WIDTH, cost.shape[1] * (1 + n_actions)))

        def loss(batch: Tensor) -> Tensor:
            logits = self._logits(take(train.situation, rows[batch]))
            own = logits[torch.arange(len(batch)), :, action[batch]]
            return F.binary_cross_entropy_with_logits(own, fraction[batch], known[batch].float())

        updates = min(MOST_UPDATES, 50 + len(rows) // 40)
        minimise(loss, torch.randint(len(rows), (updates, BATCH_ROWS)).unbind(), self, 5e-3, 0.1)
        self.requires_grad_(False)

    def _logits(self, at: Situation) -> Tensor:
        output = self.output(F.silu(self.body(at.belief))).unflatten(1, (len(self.usual), -1))
        return self.usual + output[..., :1] + output[..., 1:]

    def forward(self, at: Situation) -> Tensor:
        return self.low[:, None] + self.span[:, None] * self._logits(at).sigmoid()

    def expected(self, logs: Beliefs) -> Tensor:
        """[N, C] At the logged actions, or under practice where none was recorded."""
        episodes, n = logs.episodes, logs.episodes.n_rows
        taken = F.one_hot(episodes.action.clamp(min=0), logs.practice.shape[1])
        taken = torch.where(episodes.acted[:, None], taken, logs.practice[:n])
        return (logs.apply(self)[:n] * taken[:, None]).sum(-1)

    def filled(self, logs: Beliefs) -> Tensor:
        """[N, C] The logged costs, with the expected one in place of each that is missing."""
        cost = logs.episodes.cost
        assert cost is not None
        return torch.where(cost.isnan(), self.expected(logs), cost)
