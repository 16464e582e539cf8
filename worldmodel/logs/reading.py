"""From a table and its `data` section to split, encoded episodes."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from worldmodel.errors import InputError
from worldmodel.logs.allowed import mask_column, refuse_broken_masks
from worldmodel.logs.annotations import read_annotations
from worldmodel.logs.batches import in_order
from worldmodel.logs.config import DataConfig
from worldmodel.logs.episodes import UNKNOWN, Episodes
from worldmodel.logs.events import to_steps
from worldmodel.logs.files import from_frame, read_table
from worldmodel.logs.limits import refuse_sizes, refuse_widths
from worldmodel.logs.rewards import Formula, Rewards, names_in
from worldmodel.logs.rulebook import Deadlock, Rulebook
from worldmodel.logs.schema import ActionColumn, Feature, Lever, Schema
from worldmodel.logs.splits import Splits, split_by_group, split_by_time
from worldmodel.logs.table import Table
from worldmodel.logs.timeline import Timeline


@dataclass(frozen=True)
class Logs:
    schema: Schema
    episodes: Episodes
    splits: Splits
    table: Table
    timeline: Timeline
    columns: dict[str, pl.Series]
    """The features' raw values in each table row."""
    choices: dict[str, pl.Series]
    """The same for the actions."""
    formulas: dict[str, Formula]
    """The `reward` and the `outcome`."""
    annotations: Tensor | None
    """[N, A] The annotated return of other actions. NaN where there is none."""
    unused_annotations: dict[str, int]
    costs: dict[str, Formula]
    """What each column of `episodes.cost` is."""
    rulebook: Rulebook

    def split(self, *names: str) -> Episodes:
        """The episodes of `train`, `validation` or `test`, or of several."""
        return self.episodes.select(self.splits.of(*names))

    def rows(self, *names: str) -> Tensor:
        """[N] True on the decisions of these splits. A series is split by time."""
        if not self.schema.series:
            return torch.isin(self.episodes.episode, self.splits.of(*names))
        row, periods = self.episodes.source, split_by_time(self.episodes.n_rows)
        inside = [(row >= periods[name].start) & (row < periods[name].stop) for name in names]
        return torch.stack(inside).any(0)

    def digest(self) -> str:
        """A hash of what was read, whatever the file's spelling. Annotations are not in it.

        Costs follow a plus sign, since the world model does not depend on them.
        """
        # What a release did not have counts only where it is used, so that its folders still match.
        newer = ("allowed", "levers", "setpoints", "series")
        unused: dict[str, Any] = {key: True for key in newer if not getattr(self.schema, key)}
        unused["features"] = {"__all__": {"clip"}}
        digest = hashlib.sha256(self.schema.model_dump_json(exclude=unused).encode())
        for field in fields(self.episodes):
            part = getattr(self.episodes, field.name)
            if part is not None and field.name not in ("cost", "lawful", "familiar"):
                digest.update(part.nan_to_num(math.inf).numpy().tobytes())
        if (cost := self.episodes.cost) is None:
            return digest.hexdigest()
        own = hashlib.sha256(cost.nan_to_num(math.inf).numpy().tobytes())
        return f"{digest.hexdigest()}+{own.hexdigest()}"


def table_of(config: DataConfig, frame: Any = None, formulas: Sequence[str] | None = None) -> Table:
    """A row for each step, with the columns that the config and these formulas name.

    Without formulas it is not for training, and so may lack some codes of events.
    """
    if frame is not None:
        table = from_frame(frame, config.decimal)
    elif config.path is None:
        raise InputError("data.path is missing. Give the table's file.")
    else:
        table = read_table(config.path, config.columns, config.decimal)
    table.missing = config.missing
    if (timing := table.sheets[0].timing) not in (None, config.timing):
        raise InputError(f"{table.source}: its rows are laid out so that data.timing is {timing}.")
    if config.time and config.episode is None:
        table = table.without_copies()
    if config.events is None:
        return table
    codes = table.ids(config.events.code).unique().to_list() if config.events.code else []
    known = [*codes, *table.sheets[0].header]
    return to_steps(
        table,
        config,
        [n for f in formulas or () for n in names_in(f, "data", known)],
        formulas is None,
    )


def read_logs(
    config: DataConfig,
    seed: int = 0,
    frame: Any = None,
    also: Sequence[str] = (),
    costs: Mapping[str, str] | None = None,
    rules: Mapping[str, str] | None = None,
) -> Logs:
    """Read `config.path`, or a pandas or polars frame. Only training rows shape the schema.

    `also` names numeric columns that the caller will read from the table. `costs` and `rules`
    are expressions by name.
    """
    refuse_widths(config)
    texts = {"reward": config.reward, "outcome": config.outcome}
    table = table_of(config, frame, [*filter(None, texts.values()), *(costs or {}).values()])
    formulas = {
        k: Formula(text, f"data.{k}", table) for k, text in texts.items() if text is not None
    }
    spent = {k: Formula(text, f"constraints.{k}", table) for k, text in (costs or {}).items()}
    sources = (s for f in (*formulas.values(), *spent.values()) for s in f.sources.values())
    used = [*config.columns, *also, *sources]
    table.settle_decimal(name for name in used if name not in (config.episode, config.group))

    at = Timeline.of(table, config)
    splits = split_by_group(at.group, seed)
    in_training = np.isin(at.episode, at.episode[at.seen[at.first[splits.train]]])
    if config.episode is None:
        splits = Splits(np.arange(len(at.first)), np.zeros(0, int), np.zeros(0, int))
        in_training[:] = False
        in_training[at.seen[split_by_time(len(at.seen))["train"]]] = True
    # In time order, so that sums round alike however the file's rows are sorted.
    ordered = np.concatenate([at.seen, at.following[at.last]])
    training_rows = pl.Series(ordered[(ordered >= 0) & in_training[ordered]], dtype=pl.UInt32)

    columns = {name: _feature_column(table, config, name, at) for name in config.roles}
    choices = {name: _action_column(table, config, name) for name in config.actions}
    rewards = Rewards(formulas, table, config, at)
    described = [_describe_action(table, config, c, training_rows) for c in choices.values()]
    schema = Schema(
        features=[
            Feature.fit(columns[name][training_rows], role, smooth=config.is_continuous)
            for name, role in config.roles.items()
        ],
        actions=[column for column in described if isinstance(column, ActionColumn)],
        levers=[column for column in described if isinstance(column, Lever)],
        setpoints=config.setpoints,
        series=config.episode is None,
        reward_terms=rewards.names,
        horizon=config.horizon,
        allowed=config.allowed,
    )
    for feature in (f for f in schema.features if f.name in config.masks):
        feature.levels = [0.0, 1.0]
    refuse_sizes(table, config, schema, int(at.lengths.max()))
    for name in (*schema.setpoints, *schema.setpoints.values()):
        table.numbers(name, "; a setpoint and its observation are numbers")

    obs, action = schema.encode(columns), schema.encode_actions(choices)
    refuse_broken_masks(table, config, schema, at, action[at.acted])
    earlier, final = at.earlier[at.first], at.following[at.last]
    has_final = torch.from_numpy(final >= 0)
    episodes = Episodes(
        offsets=torch.from_numpy(at.offsets),
        obs=obs if np.array_equal(at.seen, np.arange(len(obs))) else obs[at.seen],
        action=action[at.acted],
        reward=rewards.terms,
        earlier_action=action[earlier].masked_fill(torch.tensor(earlier < 0), UNKNOWN),
        final_obs=obs[final].masked_fill(~has_final[:, None], torch.nan),
        has_final=has_final,
        terminated=rewards.terminated,
        group=torch.tensor(at.group),
        source=torch.arange(len(at.acted)),
        propensity=_propensity(table, config, at, action),
        levers=_levers(schema, choices, at) if config.is_continuous else None,
    )
    rulebook = Rulebook(schema, rules or {})
    cost = [formula.evaluate([formula.expression], config, at) for formula in spent.values()]
    episodes = replace(
        episodes,
        cost=torch.cat(cost, 1).float() if cost else None,
        lawful=_lawful(rulebook, columns, episodes, table, at),
        familiar=_familiar(rulebook, columns, episodes, at),
    )
    annotations, unused = None, dict[str, int]()
    if config.annotations:
        annotations, unused = read_annotations(config, table, at, schema, episodes.action)
    raw = columns, choices, formulas
    return Logs(schema, episodes, splits, table, at, *raw, annotations, unused, spent, rulebook)


def _familiar(
    rulebook: Rulebook, columns: dict[str, pl.Series], episodes: Episodes, at: Timeline
) -> Tensor:
    familiar = torch.ones(episodes.n_rows, dtype=torch.bool)
    for i, feature in enumerate(rulebook.schema.features):
        # Any number is a usual one, and so is a gap where training had them.
        if feature.n_codes or (not feature.gaps and columns[feature.name].has_nulls()):
            raw = torch.from_numpy(feature.raw(columns[feature.name])[at.seen, None].astype(float))
            familiar &= rulebook.usual(episodes.latest(raw), i)[:, 0]
    return familiar


def _lawful(
    rulebook: Rulebook,
    columns: dict[str, pl.Series],
    episodes: Episodes,
    table: Table,
    at: Timeline,
) -> Tensor:
    """[N, A] From the raw columns of the table."""
    if not rulebook.rules or episodes.levers is not None:
        # Hard rules on continuous actions are met by a search, when the controller acts.
        return rulebook.schema.open_actions(episodes.obs)
    parts = []
    for chunk in in_order(episodes):
        rows = at.seen[chunk.source.numpy()]
        latest = chunk.latest(
            rulebook.schema.raw({name: c.gather(rows) for name, c in columns.items()})
        )
        doses = rulebook.choices[chunk.previous_action]
        parts.append(rulebook.lawful(latest, doses, rulebook.schema.open_actions(chunk.obs)))
        try:
            rulebook.refuse_deadlock(latest, doses, parts[-1])
        except Deadlock as error:
            source, row = table.place(at.acted[chunk.source[error.row]])
            advice = "Add an exception to one of them, so that some action is always left."
            raise InputError(f"{source}, row {row}: {error.problem} {advice}") from None
    return torch.cat(parts)


def _feature_column(table: Table, config: DataConfig, name: str, at: Timeline) -> pl.Series:
    if name in config.masks:
        return mask_column(table, name, at)
    column = table.values(name, name in config.categorical)
    if name not in config.context:
        return column
    first, differs = at.constant(column)
    problem = "differs from the rest of its episode. Move the column from context to exogenous."
    table.refuse(name, differs, problem)
    return first


def _action_column(table: Table, config: DataConfig, name: str) -> pl.Series:
    action = config.actions[name]
    column = (
        table.doses(name) if action.is_dose else table.choices(name, name in config.categorical)
    )
    if not column.count():
        raise InputError(f"{table.source}, column {name!r}: no action is recorded. Fill it in.")
    if action.bins:
        table.refuse(name, column < 0, "is a negative dose. Correct it, or give edges, not bins.")
    return column


def _levers(schema: Schema, choices: dict[str, pl.Series], at: Timeline) -> Tensor:
    rows = np.stack([at.earlier, at.acted], axis=1)
    scores = np.zeros((*rows.shape, len(schema.levers)), dtype=np.float32)
    for i, lever in enumerate(schema.levers):
        scores[..., i] = (choices[lever.name].to_numpy()[rows] - lever.mean) / lever.std
    scores[rows < 0] = np.nan
    return torch.from_numpy(scores)


def _describe_action(
    table: Table, config: DataConfig, column: pl.Series, training_rows: pl.Series
) -> ActionColumn | Lever:
    action = config.actions[column.name]
    if action.low is not None and action.high is not None:
        if not column[training_rows].is_between(action.low, action.high).any():
            raise InputError(
                f"{table.source}, column {column.name!r}: no training value lies between "
                f"{action.low:g} and {action.high:g}. Give low and high in the column's units."
            )
        return Lever.fit(column[training_rows], action.low, action.high)
    if action.bins:
        return ActionColumn.by_quantile(column[training_rows], action.bins)
    if action.edges:
        return ActionColumn.binned(column[training_rows], action.edges)
    # Every row's choice needs a name, also one that the training split never saw.
    return ActionColumn.categorical(column)


def _propensity(table: Table, config: DataConfig, at: Timeline, action: Tensor) -> Tensor | None:
    if (name := config.propensity) is None:
        return None
    is_density = any(a.is_continuous for a in config.actions.values())
    values = table.numbers(name).to_numpy()
    needed = np.isin(np.arange(len(values)), at.acted) & (action != UNKNOWN).numpy()
    problem = "is not the probability of the logged action. It must be above 0 and at most 1."
    if is_density:
        problem = "is not the probability density of the logged action. It must be above 0."
    table.refuse(name, needed & ~((values > 0) & ((values <= 1) | is_density)), problem)
    return torch.from_numpy(np.where(needed, values, 1.0)[at.acted])
