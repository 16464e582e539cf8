"""The roles in two well-known layouts of ICU stays."""

from typing import Any, NamedTuple

from worldmodel.logs.sheets import plain
from worldmodel.logs.table import Table


class Line(NamedTuple):
    """Of a config's `data` section. A value of None is for the user to fill in."""

    key: str
    value: Any
    note: str | None = None


CONTEXT = ["gender", "age", "elixhauser", "re_admission"]
NOT_SEEN = [
    *["bloc", "icustayid", "subject_id", "charttime", "dbsource"],
    *["died_in_hosp", "died_within_48h_of_out_time", "mortality_90d"],
    *["delay_end_of_record_and_discharge_or_death", "median_dose_vaso"],
]
DOSES = ["max_dose_vaso", "input_4hourly"]


def _ai_clinician(table: Table) -> list[Line]:
    # Some exports scale a column that should be constant by the row, so that is checked.
    episodes = table.raw("icustayid")
    context = [
        name
        for name in CONTEXT
        if name in table
        and (table.raw(name).to_frame().group_by(episodes).n_unique()[name] == 1).all()
    ]
    other = set(map(plain, [*NOT_SEEN, *DOSES, *context]))
    observations = [n for n in table.sheets[0].header if n.strip() and plain(n) not in other]
    death = next((n for n in ("died_in_hosp", "mortality_90d") if n in table), None)
    has_raghu = "SOFA" in table and "Arterial_lactate" in table
    note = "a patient's stays are kept in one split"
    return [
        Line("episode", "icustayid"),
        Line("group", "subject_id", note)
        if "subject_id" in table
        else Line("#", "No patient id, so one patient's stays may fall in different splits."),
        Line("time", "bloc"),
        Line("timing", "same_window", "a row's vitals were averaged while its doses ran"),
        Line("observations", observations),
        *([Line("context", context)] if context else []),
        Line("actions", {name: {"bins": 5} for name in DOSES}, "zero, then quartiles"),
        Line("outcome", death and f"15 - 30 * {death}", None if death else "FILL IN"),
        *(
            [Line("#", "reward: raghu  # adds the reward of Raghu et al. on SOFA and lactate")]
            if has_raghu
            else []
        ),
    ]


def _mimic_sepsis(table: Table) -> list[Line]:
    doses = {plain(f"o:{name}") for name in DOSES}
    observations = [
        n for n in table.sheets[0].header if plain(n).startswith("o:") and plain(n) not in doses
    ]
    return [
        Line("episode", "traj"),
        Line("time", "step"),
        Line("timing", "same_window", "a row's vitals were averaged while its doses ran"),
        Line("observations", observations, "without the two doses, which are the action"),
        Line("actions", {"a:action": "categorical"}),
        Line("outcome", "r:reward", "it is paid on the last row"),
    ]


def known_layout(table: Table) -> tuple[str, list[Line]] | None:
    if all(name in table for name in ("bloc", "icustayid", *DOSES)):
        return "The layout of the AI Clinician's MIMICtable.", _ai_clinician(table)
    if all(name in table for name in ("traj", "step", "a:action", "r:reward")):
        return "The layout of microsoft/mimic_sepsis.", _mimic_sepsis(table)
    return None
