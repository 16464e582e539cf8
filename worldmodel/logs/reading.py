"""From a table and its `data` section to split, encoded episodes."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import numpy as np
import polars as pl
import torch
from torch import Tensor

from worldmodel.devices import moved
from worldmodel.errors import InputError
from worldmodel.logs import reviewing
from worldmodel.logs.actions import ActionColumn, Lever
from worldmodel.logs.allowed import refuse_broken_masks
from worldmodel.logs.annotations import read_annotations
from worldmodel.logs.columns import (
    FeatureColumns,
    action_column,
    describe_action,
    read_levers,
    read_propensity,
)
from worldmodel.logs.config import DataConfig
from worldmodel.logs.episodes import UNKNOWN, Episodes
from worldmodel.logs.events import to_steps
from worldmodel.logs.features import Feature
from worldmodel.logs.files import from_frame, read_table
from worldmodel.logs.limits import default_sample, refuse_sizes, refuse_widths
from worldmodel.logs.rewards import Formula, Rewards, names_in
from worldmodel.logs.rulebook import Rulebook
from worldmodel.logs.schema import Schema
from worldmodel.logs.splits import Splits, sampled, split_by_group, split_by_time
from worldmodel.logs.store import Store
from worldmodel.logs.table import Table
from worldmodel.logs.timeline import Timeline
from worldmodel.progress import track

HASHED_ROWS = 16_384
Item = TypeVar("Item")


@dataclass(frozen=True)
class Logs:
    schema: Schema
    episodes: Episodes
    splits: Splits
    """Of large logs, a random sample of each split's episodes."""
    whole_splits: Splits
    table: Table
    timeline: Timeline
    columns: FeatureColumns
    choices: dict[str, pl.Series]
    """The actions' raw values in each table row."""
    formulas: dict[str, Formula]
    """The `reward` and the `outcome`."""
    annotations: Tensor | None
    """[N, A] The annotated return of other actions. NaN where there is none."""
    unused_annotations: dict[str, int]
    costs: dict[str, Formula]
    """What each column of `episodes.cost` is."""
    rulebook: Rulebook

    def placed(self) -> "Logs":
        """With its tensors on the default device. Stored rows stay on disk until they are used."""
        obs, store = self.episodes.obs, self.episodes.store
        episodes = moved(replace(self.episodes, obs=obs[:0] if store else obs))
        return replace(
            self,
            episodes=replace(episodes, obs=obs) if store else episodes,
            annotations=moved(self.annotations),
            rulebook=Rulebook(self.schema, self.rulebook.texts),
        )

    @property
    def is_sampled(self) -> bool:
        return sum(map(len, self.splits)) < len(self.episodes)

    def split(self, *names: str) -> Episodes:
        """The episodes of `train`, `validation` or `test`, or of several."""
        return self.episodes.select(self.splits.of(*names))

    def rows(self, *names: str) -> Tensor:
        """[N] True on the decisions of these splits. A series is split by time."""
        if not self.schema.series:
            chosen = torch.isin(torch.arange(len(self.episodes)), self.splits.of(*names))
            return chosen.repeat_interleave(self.episodes.lengths)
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
            if part is not None and field.name not in ("cost", "lawful", "familiar", "store"):
                for start in range(0, len(part), HASHED_ROWS):
                    rows = torch.arange(start, min(len(part), start + HASHED_ROWS))
                    chunk = self.episodes.seen_at(rows) if field.name == "obs" else part[rows]
                    digest.update(chunk.nan_to_num(math.inf).numpy().tobytes())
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
    splits, training_rows = _split(at, config.episode is None, seed)
    columns = FeatureColumns(table, config, at)
    choices = {name: action_column(table, config, name) for name in config.actions}
    rewards = Rewards(formulas, table, config, at)
    described = [describe_action(table, config, c, training_rows) for c in choices.values()]
    schema = Schema(
        features=[
            Feature.fit(columns[name][training_rows], role, smooth=config.is_continuous)
            for name, role in _by_column(table, config.roles.items(), "columns")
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
    episodes = _episodes(table, config, schema, at, columns, choices, rewards)
    rulebook = Rulebook(schema, rules or {})
    cost = [formula.evaluate([formula.expression], config, at) for formula in spent.values()]
    episodes = replace(
        episodes,
        cost=torch.cat(cost, 1).float() if cost else None,
        lawful=reviewing.lawful(rulebook, columns, episodes, table, at),
        familiar=reviewing.familiar(rulebook, columns, episodes, at),
    )
    annotations, unused = None, dict[str, int]()
    if config.annotations:
        annotations, unused = read_annotations(config, table, at, schema, episodes.action)
    working = splits
    if (most := config.sample or default_sample(table, schema)) and not schema.series:
        working = sampled(splits, at.lengths, most, seed)
    raw = table, at, columns, choices, formulas
    return Logs(schema, episodes, working, splits, *raw, annotations, unused, spent, rulebook)


def _by_column(table: Table, items: Iterable[Item], description: str) -> Iterable[Item]:
    return track(items, description, leave=False) if table.is_streamed else items


def _split(at: Timeline, is_series: bool, seed: int) -> tuple[Splits, pl.Series]:
    """With the training rows, in time order so that sums round alike however a file is sorted."""
    if is_series:
        splits = Splits(np.arange(len(at.first)), np.zeros(0, int), np.zeros(0, int))
        in_training = np.zeros(len(at.episode), bool)
        in_training[at.seen[split_by_time(len(at.seen))["train"]]] = True
    else:
        splits = split_by_group(at.group, seed)
        in_training = np.isin(at.episode, at.episode[at.seen[at.first[splits.train]]])
    ordered = np.concatenate([at.seen, at.following[at.last]])
    return splits, pl.Series(ordered[(ordered >= 0) & in_training[ordered]], dtype=pl.UInt32)


def _episodes(
    table: Table,
    config: DataConfig,
    schema: Schema,
    at: Timeline,
    columns: FeatureColumns,
    choices: dict[str, pl.Series],
    rewards: Rewards,
) -> Episodes:
    action, earlier = schema.encode_actions(choices), at.earlier[at.first]
    refuse_broken_masks(table, config, schema, at, action[at.acted])
    has_final = (final := at.following[at.last]) >= 0
    rows, n, store = np.concatenate([at.seen, final[has_final]]), len(at.seen), None
    in_place = len(rows) == len(table) and (np.diff(rows) == 1).all()
    if table.is_streamed:
        features = _by_column(table, schema.features, "encoding")
        encoded = (f.encode(columns[f.name]).astype(np.float32) for f in features)
        store = Store(encoded if in_place else (column[rows] for column in encoded), len(rows))
        obs, following = store.rows, store.gather(torch.arange(n, len(rows)))
    else:
        obs = schema.encode(columns) if in_place else schema.encode(columns)[rows]
        following = obs[n:]
    final_obs = torch.full((1, obs.shape[1]), torch.nan).expand(len(final), -1)
    if has_final.any():
        final_obs = final_obs.index_put((torch.from_numpy(has_final),), following)
    return Episodes(
        offsets=torch.from_numpy(at.offsets),
        obs=obs[:n],
        action=action[at.acted],
        reward=rewards.terms,
        earlier_action=action[earlier].masked_fill(torch.tensor(earlier < 0), UNKNOWN),
        final_obs=final_obs,
        has_final=torch.from_numpy(has_final),
        terminated=rewards.terminated,
        group=torch.tensor(at.group).long(),
        source=torch.arange(n),
        propensity=read_propensity(table, config, at, action),
        levers=read_levers(schema, choices, at) if config.is_continuous else None,
        store=store,
    )
