"""Keep a rule within its limits, by a critic and a price for each cost (Altman, 1999).

The rule acts on value less priced costs, so it answers to a new price at once, with no training.
"""

import copy
from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from controllers.audit import Audit, Reading, findings
from controllers.transition import Transition
from worldmodel.networks import pick
from worldmodel.rule import Rule
from worldmodel.training import Metrics, follow, minimise

FIRST_PRICE, LOWEST_PRICE, HIGHEST_PRICE = 0.1, 1e-5, 100.0
"""In deviations of the return for each deviation of the cost."""
CONTRAST = 4.0
"""The weight of the difference between twins' errors, which is what tells actions apart."""
TRIALS, NEAR, TARGET_RATE = 20, 0.01, 0.1


class Prices:
    """Dual ascent on the logarithm, by steps that grow until they overshoot and then halve."""

    def __init__(self, level: Tensor, least_step: float) -> None:
        self.level, self.least_step = level, least_step
        self.step, self.direction = torch.full_like(level, 0.4), torch.zeros_like(level)
        self.turned = torch.zeros_like(level, dtype=torch.bool)

    def move(self, excess: Tensor) -> Tensor:
        """The next prices [C], given how far each cost is above its limit at the present ones."""
        direction = excess.sign() * (self.level > 0)
        agreed = direction * self.direction
        factor = torch.where(agreed < 0, 0.5, torch.where((agreed > 0) & ~self.turned, 1.5, 1.0))
        self.step = (self.step * factor).clamp(self.least_step, 2.0)
        self.direction, self.turned = direction, agreed < 0
        level = (self.level * (direction * self.step).exp()).clamp(max=HIGHEST_PRICE)
        level = torch.where((self.level == 0) & (excess > 0), FIRST_PRICE, level)
        self.level = level * (level > LOWEST_PRICE)
        return self.level


class Lagrangian:
    """A cost's critic is trained only once its limit has been broken, so a slack one is free."""

    def __init__(self, rule: Rule, audit: Audit, imagine: Callable[[], Transition]) -> None:
        self.rule, self.audit, self.imagine = rule, audit, imagine
        self.unit = audit.train.scale / audit.scale
        self.targets: dict[int, nn.Module] = {}
        """The target network of each critic that is being trained."""
        self.prices: Prices | None = None
        self.findings: dict[str, dict[str, Any]] = {}
        self.metrics: Metrics = {}

    def loss(self, batch: Transition, among: list[int]) -> Tensor:
        """The temporal-difference loss of these costs' critics, on imagined twins."""
        with torch.no_grad():
            costs, policy = self.audit.costs(batch.now), self.rule(batch.next)
            # Where nothing ends an episode, only the discount keeps a total finite.
            goes_on = batch.carry / (self.audit.train.discount if self.audit.ends else 1)
        total = torch.zeros(())
        for i in among:
            critic, target = self.rule.costs[i], self.targets[i]
            follow(target, critic, TARGET_RATE)
            later = (policy * target(batch.next)).sum(-1)
            wanted = pick(costs[:, i], batch.action) + goes_on * later
            errors = (pick(critic(batch.now), batch.action) - wanted) / self.audit.scale[i]
            first, second = errors.view(-1, 2).T
            total = total + ((first + second) ** 2 + CONTRAST * (first - second) ** 2).mean() / 4
        return total

    def watch(self, broken: Tensor, updates: int, again: bool = False) -> None:
        """Start training the critics of these costs [C], with some updates to catch up."""
        new = [i for i in broken.nonzero()[:, 0].tolist() if again or i not in self.targets]
        self.targets |= {i: copy.deepcopy(self.rule.costs[i]).requires_grad_(False) for i in new}
        if new and updates:
            critics = nn.ModuleList(self.rule.costs[i] for i in new)
            minimise(lambda _: self.loss(self.imagine(), new), range(updates), critics, 3e-3, 0.01)
            critics.zero_grad()

    def note(self, reading: Reading) -> None:
        named = zip(self.audit.names, reading.estimate, self.rule.price.clone(), strict=True)
        for name, estimate, price in named:
            self.metrics |= {f"cost/{name}": estimate, f"price/{name}": price}

    def adjust(self, updates: int) -> None:
        """One step of dual ascent."""
        self.note(reading := self.audit.read(self.rule, share=0.2))
        self.watch(reading.excess > 0, updates)
        self.prices = self.prices or Prices(self.rule.price / self.unit, least_step=0.1)
        self.rule.price.copy_(self.unit * self.prices.move(reading.excess))

    @torch.no_grad()
    def settle(self, updates: int) -> None:
        """Find the lowest prices that keep the final rule within its limits, or else nearest."""
        rule, audit, trained = self.rule, self.audit, self.rule.price / self.unit
        trials: list[tuple[Tensor, Reading]] = []

        def attempt(level: Tensor) -> Tensor:
            rule.price.copy_(self.unit * level)
            trials.append((level, audit.read(rule)))
            return trials[-1][1].excess

        if ((excess := attempt(0 * trained)) > 0).any():
            start = torch.where((trained == 0) & (excess > 0), FIRST_PRICE, trained)
            prices = Prices(start, least_step=1e-4)
            # A rule that is not trusted in full is not the one that the critics followed.
            self.watch(prices.level > 0, updates, again=bool(rule.trust < 1))
            for _ in range(TRIALS):
                excess = attempt(level := prices.level)
                is_tight = (excess <= 0) & ((excess > -NEAR) | (level == 0))
                if (is_tight | (excess > 0) & (level == HIGHEST_PRICE)).all():
                    break
                self.watch(excess > 0, updates)
                prices.move(excess)

        above = torch.stack([reading.excess.clamp(min=0).sum() for _, reading in trials])
        nearest = above <= (above.min() + NEAR if above.min() else 0)
        level, reading = min(compress(trials, nearest), key=lambda trial: float(trial[0].sum()))
        rule.price.copy_(self.unit * level)
        self.findings = findings(audit.names, audit.limit, rule.price, reading, audit.names)

    @property
    def infeasible(self) -> set[str]:
        return {name for name, found in self.findings.items() if not found["feasible"]}
