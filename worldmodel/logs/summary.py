"""What `check` prints: only what the data says, so the same data prints the same text."""

from typing import Any

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from worldmodel.logs.features import Feature, spellings
from worldmodel.logs.reading import Logs
from worldmodel.networks import pick


def summarise(logs: Logs) -> str:
    sections = [_cohort(logs), _features(logs), _actions(logs), _rewards(logs), _safety(logs)]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def cohort(logs: Logs) -> dict[str, int]:
    """Where the table's rows went. A name that is indented is part of the one above."""
    episodes, at, horizon = logs.episodes, logs.timeline, logs.schema.horizon or torch.inf
    counts: dict[str, Any] = {**logs.table.ledger, "Rows": len(logs.table)}
    left_out, splits = at.episode.max() + 1 - len(episodes), logs.whole_splits._asdict()
    if logs.schema.series:
        periods = {f"  {name}": logs.rows(name).sum() for name in splits}
        counts |= {
            "Unbroken stretches": len(episodes),
            "One-row stretches left out": left_out,
            "Decisions": episodes.n_rows,
            **periods,
            "  in the margins between those": episodes.n_rows - sum(periods.values()),
        }
    else:
        at_horizon = ~episodes.terminated & (episodes.lengths >= horizon)
        counts |= {
            "Groups": len(episodes.group.unique()),
            "Episodes": len(episodes),
            "  ended": episodes.terminated.sum(),
            "  cut at or after the horizon": at_horizon.sum(),
            "  censored (cut earlier)": (~episodes.terminated & ~at_horizon).sum(),
            **{f"  {name}": len(index) for name, index in splits.items()},
            "One-row episodes left out": left_out,
            "Decisions": episodes.n_rows,
            "  beyond the horizon": (episodes.lengths.double() - horizon).clamp(min=0).sum(),
        }
    counts |= {
        "  missing actions": (~episodes.acted).sum(),
        "  missing rewards": episodes.reward.isnan().any(1).sum(),
        "  uneven time steps": at.uneven_steps(),
    }
    if logs.is_sampled:
        counts["Episodes in the working sample"] = sum(map(len, logs.splits))
        counts |= {f"  from {name}": len(index) for name, index in logs.splits._asdict().items()}
    if logs.annotations is not None:
        counts["Annotations"] = logs.annotations.isfinite().sum()
        counts |= {f"  not used, {why}": n for why, n in logs.unused_annotations.items()}
    return {name: int(count) for name, count in counts.items()}


def _cohort(logs: Logs) -> list[str]:
    lengths, intervals = logs.episodes.lengths, logs.timeline.intervals
    lines = [f"{name + ':':<32}{n:>9}" for name, n in cohort(logs).items()]
    if not logs.schema.series:
        lines.append(
            f"Episode length: {lengths.min()} to {lengths.max()}, median {lengths.median()}"
        )
    elif len(intervals):
        lines.append(f"Median time step: {np.median(intervals):.4g}")
    return lines


def _features(logs: Logs) -> list[str]:
    return ["Columns", *(_feature(f, logs.columns[f.name]) for f in logs.schema.features)]


def _range(values: NDArray) -> str:
    return f"{values.min():.5g} to {values.max():.5g}, median {np.median(values):.5g}"


def _feature(feature: Feature, column: pl.Series) -> str:
    if feature.categories:
        names = spellings(column)
        held = ", ".join(names[:8]) + (f", ... ({len(names)} categories)" if len(names) > 8 else "")
        if unseen := int(np.isnan(feature.encode(column)).sum()) - column.null_count():
            held += f"; {unseen} cells of categories unseen in training count as missing"
    elif len(values := column.drop_nulls().to_numpy()):
        held = _range(values)
    else:
        held = "no values"
    missing = f"missing {column.null_count()} ({column.null_count() / len(column):.0%})"
    return f"  {feature.name} ({feature.role}): {held}; {missing}"


def _actions(logs: Logs) -> list[str]:
    schema, episodes = logs.schema, logs.episodes
    logged = (episodes.action + 1).bincount(minlength=1 + schema.n_actions)[1:]
    lines = [f"Actions: {logged.count_nonzero()} of {schema.n_actions} combinations are logged"]
    lines = lines if schema.actions else ["Actions"]
    for lever in schema.levers:
        values = logs.table.numbers(lever.name).drop_nulls().to_numpy()
        outside = ((values < lever.low) | (values > lever.high)).sum()
        bounds = f"{outside} rows outside {lever.low:.5g} to {lever.high:.5g}"
        lines.append(f"  {lever.name}: {_range(values)}; {bounds}")
    for column, shares in zip(schema.actions, schema.by_column(logged.double()), strict=True):
        counts = shares.long().tolist()
        lines.append(f"  {column.name}")
        for label, value, count in zip(column.labels, column.values, counts, strict=True):
            given = f" (acts as {value:.4g})" if column.edges else ""
            lines.append(f"    {label}{given}: {count}")
    return lines


def _rewards(logs: Logs) -> list[str]:
    episodes = logs.episodes
    lines = ["Reward terms"]
    for name, term in zip(logs.schema.reward_terms, episodes.reward.double().T, strict=True):
        values = term[episodes.ends] if name == "outcome" else term
        known = values[~values.isnan()]
        lines.append(
            f"  {name}: {known.min() + 0:.5g} to {known.max() + 0:.5g}, "
            f"mean {known.mean() + 0:.5g}; missing {len(values) - len(known)}"
        )
    return lines


def _safety(logs: Logs) -> list[str]:
    episodes, lines = logs.episodes, []
    if episodes.cost is not None:
        lines.append("Costs")
        for name, cost in zip(logs.costs, episodes.cost.double().T, strict=True):
            total, missing = cost.nansum() / len(episodes), int(cost.isnan().sum())
            lines.append(f"  {name}: {total + 0:.5g} recorded an episode; missing {missing}")
    if episodes.lawful is not None:
        against = ~pick(episodes.lawful, episodes.action) & episodes.acted
        lines.append(f"Logged decisions that the rules would forbid: {int(against.sum())}")
    return lines
