"""Dates and times in their usual spellings."""

from itertools import product

import polars as pl

DATES = ["%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%b-%d-%Y", "%d-%B-%Y", "%B-%d-%Y"]
SHORT_DATES = [date.replace("%Y", "%y") for date in DATES[1:]]
CLOCKS = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p", "%H:%M:%S%.f%#z", "%H:%M%#z"]
PARTS = (
    r"^(?<a>\d{1,4}|[A-Za-z]{3,9})[-/., ]+(?<b>\d{1,2}|[A-Za-z]{3,9})[-/., ]+(?<c>\d{1,4})"
    r"(?:(?:T|,? +)(?<clock>.+))?$"
)
OFFSET = r"\d:\d\d.*(Z|UTC|GMT|[+-]\d\d:?(\d\d)?) *$"


def _seconds(cells: pl.Series, form: str) -> pl.Series:
    stamps = cells.str.to_datetime(form, time_unit="us", strict=False)
    return stamps.dt.epoch("us") / 1e6


def readings(cells: pl.Series, form: str | None = None) -> list[pl.Series]:
    """Each way to read text cells as seconds since 1970, with null where a cell does not fit.

    A column keeps one order of day, month and year throughout. Its clocks may vary, since
    spreadsheets leave out midnight and whole seconds.
    """
    if form is not None:
        return [_seconds(cells, form)]
    alone = cells.str.contains(r"^\d{1,2}:\d\d")
    dated = ("1970-01-01 " + cells).zip_with(alone, cells)
    parts = dated.str.extract_groups(PARTS).struct.unnest()
    date = parts["a"] + "-" + parts["b"] + "-" + parts["c"]
    clock = parts["clock"].fill_null("00:00").str.replace(r" ?(Z|UTC|GMT)$", "+00:00")
    clock = clock.str.replace(r" ([+-]\d)", "$1")
    if (parts["a"].str.len_chars() == 4).all() and parts["a"].str.contains(r"\d").all():
        dates = DATES[:1]
    else:
        dates = DATES[1:] if (parts["c"].str.len_chars() == 4).any() else SHORT_DATES
    stamps = date + " " + clock
    found = {date: pl.Series([None] * len(cells), dtype=pl.Float64) for date in dates}
    for date_form, clock_form in product(dates, CLOCKS):
        if found[date_form].has_nulls():
            parsed = _seconds(stamps, f"{date_form} {clock_form}")
            found[date_form] = found[date_form].fill_null(parsed)
    return list(found.values())
