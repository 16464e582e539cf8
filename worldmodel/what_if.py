"""Forecast one course under different plans, in the learned model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor

from worldmodel.continuous.model import ContinuousModel
from worldmodel.continuous.pilot import Pilot
from worldmodel.continuous.policy import ContinuousPolicy
from worldmodel.dynamics.layout import Layout, Row
from worldmodel.dynamics.model import WorldModel
from worldmodel.errors import InputError
from worldmodel.logs.coding import Coder
from worldmodel.logs.histories import Histories
from worldmodel.logs.schema import Schema
from worldmodel.networks import pick
from worldmodel.simulator import Simulator
from worldmodel.tuples import take

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SAMPLES, LONGEST, MOST_PANELS = 400, 5000, 6
REWARD, ENDED = "total reward", "chance of having ended"


class Plan(NamedTuple):
    actions: Tensor
    """[T, action columns] Raw."""
    given: Tensor
    """[T, F] Encoded rows, of which the context and exogenous columns are used."""


class Moment(NamedTuple):
    """One step of S samples."""

    slots: Tensor
    reward: Tensor
    end: Tensor
    supported: Tensor


@dataclass(frozen=True)
class Forecast:
    table: pl.DataFrame
    """`plan`, `step`, `column`, `mean`, the 90% band from `low` to `high`, and `supported`."""

    def plot(
        self, path: str | PathLike[str] | None = None, columns: list[str] | None = None
    ) -> "Figure":
        """A panel for each of the columns, or for those in which the plans differ most."""
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        names = columns or self._most_different()
        with rc_context({"text.parse_math": False}):
            figure = Figure(figsize=(6.4, 0.8 + 1.7 * len(names)), layout="constrained")
            panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
            for axes, name in zip(panels, names, strict=True):
                for own in self.table.filter(column=name).partition_by("plan"):
                    (line,) = axes.plot(own["step"], own["mean"], label=own["plan"][0])
                    band = own["step"], own["low"], own["high"]
                    axes.fill_between(*band, color=line.get_color(), alpha=0.15, linewidth=0)
                    odd = own.filter(pl.col("supported") < 0.5)
                    axes.plot(odd["step"], odd["mean"], "x", color=line.get_color())
                axes.set_title(name, size=10)
            panels[-1].set_xlabel("Steps ahead, in the model. Bands are 90%; x marks no support")
            panels[0].legend()
            if path is not None:
                figure.savefig(path)
        return figure

    def _most_different(self) -> list[str]:
        apart = pl.col("mean").std().over("column", "step") / (
            pl.col("high") - pl.col("low") + 1e-9
        )
        table = self.table.with_columns(apart=apart.fill_null(0))
        ranked = table.group_by("column", maintain_order=True).agg(pl.col("apart").mean())
        return ranked.sort("apart", descending=True, maintain_order=True)["column"][
            :MOST_PANELS
        ].to_list()


def read_plans(actions: Mapping[str, Any], schema: Schema, latest: Tensor) -> dict[str, Plan]:
    """One plan, or several by name. `latest` [F] holds what a plan does not give."""
    coder, plans = Coder(schema), {}
    named = actions if all(isinstance(p, Mapping) for p in actions.values()) else {"plan": actions}
    settable = [c.name for c in schema.controls] + [
        f.name for f in schema.features if f.role == "exogenous"
    ]
    for name, plan in named.items():
        if stray := set(plan) - set(settable):
            raise InputError(f"A plan sets {min(stray)!r}. It can set only: {', '.join(settable)}.")
        steps = max([1, *map(np.size, plan.values())])
        if steps > LONGEST:
            raise InputError(f"The plan {name!r} has {steps:,} steps. The limit is {LONGEST:,}.")
        whole = {k: v if np.ndim(v) else [v] * steps for k, v in plan.items()}
        if any(len(values) != steps for values in whole.values()):
            raise InputError(f"In the plan {name!r}, give each column one value, or {steps}.")
        own = coder.read_taken({c.name: [None] * steps for c in schema.controls} | whole, steps)
        if own.isnan().any():
            raise InputError(f"The plan {name!r} must give every action column at every step.")
        given = coder.read_some(whole, steps)
        plans[str(name)] = Plan(own, coder.encode(torch.where(given.isnan(), latest, given)))
    if not plans:
        raise InputError("what_if needs a plan, as in {'dose': [0, 50, 50]}.")
    return plans


def in_discrete(model: WorldModel, logs: Histories, plan: Plan, seed: int) -> Iterator[Moment]:
    state = take(model.encoder(logs.episodes), logs.episodes.last_rows[-1].repeat(SAMPLES))
    generator, joint = torch.Generator().manual_seed(seed), Coder(model.schema).joint(plan.actions)
    for action, given in zip(joint[:, None].expand(-1, SAMPLES), plan.given, strict=True):
        supported = pick(model.situation(state).supported, action)
        step = Simulator(model).imagine(state, action, given.expand(SAMPLES, -1), generator)
        state = step.state
        yield Moment(state.known, step.reward, step.end, supported)


def in_continuous(pilot: Pilot, logs: Histories, plan: Plan, seed: int) -> Iterator[Moment]:
    model: ContinuousModel = pilot.model
    n, generator = SAMPLES - SAMPLES % -model.sizes.members, torch.Generator().manual_seed(seed)
    history = take(model.memory(logs.episodes), logs.episodes.last_rows[-1].repeat(n))
    controls = ContinuousPolicy(pilot).control(plan.actions)[:, None].expand(-1, n, -1)
    for control, given in zip(controls, plan.given, strict=True):
        replay = model.memory.observe(history, control, given.expand(n, -1))
        luck = torch.randn(n, len(model.numbers), generator=generator)
        step = model.imagine(history, control, replay._replace(age=0 * replay.age), luck, generator)
        sources = history.latest, step.following, control, history.controls[..., 0]
        margin = pilot.margin(history.latest, control) if pilot.guardian else torch.zeros(n)
        history = step.history
        yield Moment(history.latest, *model.payoff(step.guessed, *sources), margin >= 0)


def summarise(schema: Schema, courses: Mapping[str, Iterator[Moment]], vouched: bool) -> Forecast:
    """Columns are those of the episodes that go on. A category gets the chance of each value."""
    layout, tables = Layout(schema.features), []
    for name, moments in courses.items():
        slots, reward, end, supported = (
            torch.stack(part, 1) for part in zip(*moments, strict=True)
        )
        alive = (1 - end).cumprod(1)
        reached = torch.nn.functional.pad(alive[:, :-1], (1, 0), value=1.0)
        ones = torch.ones(reward.numel(), layout.n_columns)
        coded = layout.collapse(Row(slots.flatten(0, 1), ones)).unflatten(0, reward.shape)
        paths = {REWARD: ((reached * reward).cumsum(1), None)}
        paths |= {ENDED: (1 - alive, None)} if end.max() > 1e-3 else {}
        for feature, values in zip(schema.observed, coded.unbind(-1), strict=False):
            for i, category in enumerate(feature.categories):
                paths[f"{feature.name} = {category}"] = (values.round() == i).float(), alive  # type: ignore[assignment]
            if not feature.categories:
                own = values.round() if feature.levels else values
                paths[feature.name] = torch.from_numpy(feature.decode(own.numpy())), alive  # type: ignore[assignment]
        share = (supported.float().mean(0) * vouched).numpy()
        for column, (values, weight) in paths.items():
            weights = (
                (torch.ones_like(alive) if weight is None else weight + 1e-30).double().numpy()
            )
            low, high = np.quantile(
                values.numpy(), [0.05, 0.95], 0, method="inverted_cdf", weights=weights
            )
            figures = {"mean": np.average(values.numpy(), 0, weights), "low": low, "high": high}
            frame = pl.DataFrame(figures | {"supported": share}).cast(pl.Float64)
            keys = {
                "plan": pl.lit(name),
                "step": pl.int_range(1, pl.len() + 1),
                "column": pl.lit(column),
            }
            tables.append(frame.with_columns(**keys).select(*keys, *frame.columns))
    return Forecast(pl.concat(tables))
