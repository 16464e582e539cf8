"""How a policy behaves beside logged practice, by the measures of Yan et al. (2025).

Figures named `model_...` come from rollouts in the world model, and have no interval.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from worldmodel.beliefs import Beliefs
from worldmodel.dynamics.model import WorldModel
from worldmodel.logs.episodes import Episodes
from worldmodel.networks import Situation, pick
from worldmodel.rollout import Visit, spread_starts, visits, while_running, whole_episode

IMAGINED_STEPS, FEWEST_EPISODES, LONGEST = 40_000, 50, 2000


class Steps(NamedTuple):
    """N steps, logged or imagined."""

    latest: Tensor
    """[N, F] The encoded columns."""
    previous: Tensor
    action: Tensor
    unsupported: Tensor
    end: Tensor
    """The chance that the episode ends here."""
    outcome: Tensor
    """The mean of the reward's last term if it does."""
    first: Tensor


def logged_steps(model: WorldModel, logs: Beliefs) -> Steps:
    episodes = logs.episodes
    return Steps(
        model.encoder.latest(logs.state)[: episodes.n_rows],
        episodes.previous_action,
        episodes.action,
        ~logs.logged(logs.situation.supported),
        episodes.ends.float(),
        episodes.reward[:, -1],
        episodes.step == 0,
    )


def imagined_steps(
    model: WorldModel, logs: Beliefs, policy: Callable[[Situation], Tensor]
) -> Steps:
    episodes = logs.episodes
    n = min(IMAGINED_STEPS * len(episodes) // episodes.n_rows, 10 * len(episodes))
    starts, most = spread_starts(logs, max(FEWEST_EPISODES, n)), min(LONGEST, whole_episode(model))

    def steps(v: Visit) -> tuple[Steps, Tensor]:
        return Steps(
            model.encoder.latest(v.state),
            v.state.action,
            v.action,
            ~pick(v.at.supported, v.action),
            v.step.end,
            v.step.outcome,
            v.state.step == 0,
        ), v.running

    return while_running(map(steps, visits(model, lambda at, _: policy(at), logs, starts, most)))


def _mean(values: Tensor) -> float | None:
    return float(mean) if (mean := values.double().nanmean()).isfinite() else None


def support(model: WorldModel, steps: dict[str, Steps]) -> dict[str, Any] | None:
    """The share of steps that the guardian flags, for each source of steps."""
    if model.guard.guardian is None:
        return None
    shares = {name: _mean(s.unsupported[s.action >= 0]) for name, s in steps.items()}
    return {"false_alarms": model.guard.guardian.rate} | shares


def action_change(model: WorldModel, steps: dict[str, Steps]) -> dict[str, Any] | None:
    """The mean size of the change between consecutive doses: of each, and their Euclidean norm."""
    doses = {c.name: i for i, c in enumerate(model.schema.actions) if not c.is_text}
    if not doses:
        return None
    values, found = model.guard.rulebook.choices[:, list(doses.values())], {}
    for name, own in steps.items():
        change = (values[own.action] - values[own.previous]).abs()
        columns = dict(zip(doses, map(_mean, change.T), strict=True))
        found[name] = {"norm": _mean(change.norm(dim=1)), "columns": columns}
    return found


def mortality(model: WorldModel, train: Episodes, steps: dict[str, Steps]) -> dict[str, Any] | None:
    """The share of episodes that end with the worse of exactly two outcomes."""
    terms, ended = model.schema.reward_terms, train.reward[train.ends, -1]
    outcomes = ended[ended.isfinite()].unique()
    if len(outcomes) != 2 or (len(terms) > 1 and terms[-1] != "outcome"):
        return None
    worse, better = outcomes.tolist()
    found = {"outcome": worse}
    for name, own in steps.items():
        chance = own.end * ((better - own.outcome) / (better - worse)).clamp(0, 1)
        known = own.first.sum() - (own.end * own.outcome.isnan()).sum()
        found[name] = float(chance.nansum() / known) if known else None
    return found


def concordance(logs: Beliefs, policy: Tensor) -> dict[str, float | None]:
    """How often the logged action is the one chosen: by the policy, and by practice drawn again."""
    both = {"policy": policy, "practice": logs.practice}
    return {
        name: _mean(logs.logged(chances)[logs.episodes.acted]) for name, chances in both.items()
    }


def intensification(
    model: WorldModel, logs: Beliefs, policy: Tensor, cost: int
) -> dict[str, Any] | None:
    """Of the logged decisions that follow a step with this cost, the share that raise a dose."""
    episodes = logs.episodes
    assert episodes.cost is not None
    values = model.guard.rulebook.choices[:-1, [not c.is_text for c in model.schema.actions]]
    previous = episodes.previous_action
    unsafe = (episodes.cost[:, cost].roll(1) > 0) & (episodes.step > 0) & (previous >= 0)
    if not values.shape[1] or not len(rows := (unsafe & episodes.acted).nonzero()[:, 0]):
        return None
    raises = (values[None] > values[:, None]).any(-1)[previous[rows]]
    return {
        "decisions": len(rows),
        "logged": _mean(pick(raises, episodes.action[rows])),
        "policy": _mean((policy[rows] * raises).sum(-1)),
    }
