"""`worldmodel init`: a config with the roles that a table's layout and names suggest."""

import json
import re
from collections.abc import Iterable
from typing import Any

import polars as pl

from worldmodel.logs import cells
from worldmodel.logs.limits import MOST_CATEGORIES
from worldmodel.logs.sheets import plain
from worldmodel.logs.table import FILE, ROW, Table
from worldmodel.pipeline.layouts import Line, known_layout

NAMES = {
    "episode": r"((icu)?stay|episode|traj(ectory)?|run|batch|breath|encounter|case|hadm)(id)?",
    "group": r"(subject|patient|user|person|participant)(id|index)?|id",
    "time": r"bloc|step|t|(decision)index|(chart|date)?time(stamp)?(sec|s|min|h)?|date|hour|day",
    "propensity": r"propensity(score)?|pscore",
    "terminated": r"terminated|terminal|done",
    "reward": r"reward|r|click",
    "code": r"code|tag(name)?|variable|itemid",
    "value": r"(numeric)?value|valuenum",
    "quality": r"quality|status",
}
ACTION = re.compile(
    r"^(action|cmd|send$|itemid$|heater|valve|treatment$|input(?!total))"
    r"|dose|bolus|(?<!heart)(?<!resp)(?<!respiratory)rate$"
)
OUTCOME = re.compile(r"died|death|mortal|expire|surviv|outcome|discharge")
SETPOINT = re.compile(r"setpoint|^sp\d*$|^target")
MOST_CHOICES, MOST_ROWS = 40, 200_000
TIMING = (
    "FILL IN: observe_then_act if a row holds what was known before its action, "
    "or same_window if it was averaged while the action was applied"
)
NO_ACTIONS = "FILL IN, as in {dose: {bins: 5}, valve: {low: 0, high: 1}}. Move them from above"
NO_REWARD = 'FILL IN: a column, or an expression such as "-abs(next_level - 5)". Or give an outcome'


def _key(name: str) -> str:
    return re.sub(r"\W", "", plain(name))


class Sample:
    """The first rows of a table, as numbers where they are numbers."""

    def __init__(self, table: Table) -> None:
        self.names = [name for name in table.sheets[0].header if name.strip()]
        self.n_files, self.timing = len(table.sheets), table.sheets[0].timing
        self.table = table.where(pl.int_range(len(table), eager=True).to_numpy() < MOST_ROWS)
        self.table.settle_decimal(self.names)
        self.roles = {
            role: next((n for n in self.names if re.fullmatch(pattern, _key(n))), None)
            for role, pattern in NAMES.items()
        }

    def column(self, name: str) -> pl.Series:
        raw = self.table.raw(name)
        values, bad = cells.numbers(raw, self.table.decimal or ".")
        return cells.text(raw) if bad.sum() > values.count() else values


def _action(column: pl.Series, is_series: bool) -> Any:
    values = column.drop_nulls()
    if values.dtype == pl.String or not len(values):
        return "categorical"
    low, high = float(values.to_numpy().min()), float(values.to_numpy().max())
    if not is_series and values.n_unique() <= MOST_CHOICES and (values == values.round()).all():
        return "categorical"
    return {"bins": 5} if not is_series and low == 0 else {"low": low, "high": high}


def _events(sample: Sample, episode: str | None) -> list[Line]:
    roles = sample.roles
    counts = sample.table.ids(roles["code"] or "").rename("code").value_counts()
    codes = counts.sort("count", "code", descending=[True, False])["code"].to_list()
    actions = [code for code in codes if ACTION.search(_key(code))]
    outcomes = [code for code in codes if OUTCOME.search(_key(code))]
    rates = [code for code in actions if "rate" in _key(code) or not episode]
    form = {"bins": 5} if episode else {"low": None, "high": None}
    lines = [
        Line(
            "observations",
            [c for c in codes if c not in actions + outcomes][:50],
            "the commonest codes",
        ),
        Line(
            "actions", dict.fromkeys(actions, form) or None, "check these" if actions else "FILL IN"
        ),
        Line("reward", None, f"FILL IN this, an outcome or both. Outcome codes: {_flow(outcomes)}"),
        Line("events", ...),
        Line("  step", None, "FILL IN: the length of a step, such as 4h or 10s"),
        *(Line(f"  {key}", roles[key]) for key in ("code", "value", "quality") if roles[key]),
        Line("  rates", rates, "they hold until changed"),
        Line("  amounts", [c for c in actions if c not in rates], "they add up"),
    ]
    return lines


def _wide(sample: Sample, episode: str | None, used: set[str | None]) -> list[Line]:
    columns = {name: sample.column(name) for name in sample.names if name not in used}
    is_plant = episode in (None, FILE)
    left = {n for n, c in columns.items() if c.drop_nulls().n_unique() < 2}
    actions = {
        n: _action(c, is_plant)
        for n, c in columns.items()
        if ACTION.search(_key(n)) and n not in left
    }
    left |= {
        n
        for n, c in columns.items()
        if OUTCOME.search(_key(n))
        or (c.dtype == pl.String and c.n_unique() > min(MOST_CATEGORIES, len(c) / 2))
        # A column that is named after an action usually describes it.
        or any(_key(n).startswith(_key(a)) for a in actions)
    } - set(actions)
    seen = [name for name in columns if name not in left and name not in actions]
    given = [name for name in seen if SETPOINT.search(_key(name))]
    context = []
    if episode and episode != ROW and seen:
        frame = pl.DataFrame([columns[name] for name in seen])
        kinds = frame.group_by(sample.table.raw(episode).rename("\0")).agg(
            pl.all().drop_nulls().n_unique()
        )
        context = [name for name in seen if (kinds[name] <= 1).all()]
    observations = [name for name in seen if name not in given + context]
    context = context if observations else []
    reward, given = sample.roles["reward"], [n for n in given if observations and n not in context]
    lines = [Line("observations", observations or seen, "only what is known when acting")]
    lines += [Line("context", context, "constant in an episode")] * bool(context)
    lines += [Line("exogenous", given, "no action affects them")] * bool(given)
    lines += [
        Line("actions", actions or None, "check these, and any bounds" if actions else NO_ACTIONS),
        Line("reward", reward, None if reward else NO_REWARD),
    ]
    return lines + [Line("#", f"Left out: {_flow([n for n in columns if n in left])}")] * bool(left)


def _guessed(sample: Sample) -> list[Line]:
    roles = sample.roles
    episode, group, note = (
        roles["episode"] or roles["group"],
        roles["episode"] and roles["group"],
        None,
    )
    if not episode and roles["propensity"]:
        episode, note = ROW, "each row is a decision of its own"
    elif not episode and sample.n_files > 2:
        episode, note = FILE, "each file is an episode. For one series, remove this and the horizon"
    lines = (
        [Line("episode", episode, note)]
        if episode
        else [Line("#", "No episode column: one series.")]
    )
    lines += [Line("group", group, "kept together in splits")] if group else []
    if roles["time"] and episode != ROW:
        lines.append(Line("time", roles["time"]))
    if roles["code"] and roles["value"]:
        return lines + _events(sample, episode)
    timing = sample.timing or ("observe_then_act" if episode == ROW else None)
    lines.append(Line("timing", timing, None if timing else TIMING))
    optional = [key for key in ("propensity", "terminated") if roles[key] and episode]
    lines += _wide(
        sample, episode, {roles[key] for key in ("episode", "group", "time", "reward", *optional)}
    )
    lines += [Line(key, roles[key]) for key in optional]
    return lines + (
        [Line("horizon", 100, "the steps over which value counts")] if episode == FILE else []
    )


def _flow(value: Any) -> str:
    """YAML on one line. Whatever could be mistaken for something else is quoted."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(k)}: {_flow(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z_][\w./]*", value)
    if is_word and value.lower() not in ("true", "false", "null"):
        return value
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _written(lines: Iterable[Line]) -> Iterable[str]:
    for key, value, note in lines:
        comment = f"  # {note}" if note else ""
        if key == "#":
            yield f"  # {value}"
        elif key == "actions" and value:
            yield f"  {key}:{comment}"
            yield from (f"    {_flow(name)}: {_flow(form)}" for name, form in value.items())
        else:
            yield f"  {key}:{'' if value in (None, ...) else ' ' + _flow(value)}{comment}"


def propose(table: Table, path: str) -> str:
    """The text of a config. Keys that cannot be known are left empty, and marked FILL IN."""
    sample = Sample(table)
    title, lines = known_layout(sample.table) or (
        "Roles are guessed from names: check each.",
        _guessed(sample),
    )
    return "\n".join([f"# {title}", "data:", *_written([Line("path", path), *lines])]) + "\n"
