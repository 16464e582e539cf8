"""Delimited text and spreadsheets: find the header, and keep every cell as text."""

import bz2
import csv
import gzip
import io
import logging
import lzma
import math
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from statistics import mode

import charset_normalizer
import polars as pl

from worldmodel.errors import InputError, needing
from worldmodel.logs.sheets import Sheet, plain

log = logging.getLogger(__name__)
LINES_ABOVE_HEADER = 50
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
SEPARATORS = ["\t", ";", "|", ","]
BETWEEN_CELLS = re.compile(r'[,;|\t"#]')
UNPACK: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
}


def _header(rows: list[list[str]], wanted: list[str]) -> int:
    """The row that holds most of the wanted names. With none, the first that is as wide as most."""
    names = {plain(part) for name in wanted for part in BETWEEN_CELLS.split(name)} - {""}
    matches = [len(names.intersection(map(plain, row))) for row in rows]
    if max(matches):
        return matches.index(max(matches))
    widths = [max((i + 1 for i, cell in enumerate(row) if cell.strip()), default=0) for row in rows]
    usual = mode([width for width in widths if width > 1] or [1])
    return next((i for i, width in enumerate(widths) if width >= usual), 0)


def _cells(lines: list[str], wanted: list[str]) -> list[list[str]]:
    """Roughly, before the header is known. With no names to go by, by the steadiest separator."""
    if wanted:
        return [
            BETWEEN_CELLS.split(x) if set(x) & set(SEPARATORS) else x.strip("# ").split()
            for x in lines
        ]

    def steadiness(rows: list[list[str]]) -> int:
        widths = [len(row) for row in rows if len(row) > 1]
        return widths.count(mode(widths)) if 2 * len(widths) > sum(map(bool, rows)) else 0

    lines = ["" if line.startswith("#") else line for line in lines]
    ways = [[next(csv.reader([x], delimiter=own), []) for x in lines] for own in SEPARATORS]
    return max([*ways, [line.split() for line in lines]], key=steadiness)


def read_text(path: Path, wanted: list[str]) -> list[Sheet]:
    if path.suffix.lower() != ".zip":
        return [
            _sheet(str(path), UNPACK.get(path.suffix.lower(), bytes)(path.read_bytes()), wanted)
        ]
    with zipfile.ZipFile(path) as archive:
        names = [n for n in sorted(archive.namelist()) if not re.search(r"/$|(^|/)(\.|__)", n)]
        return [_sheet(str(path / name), archive.read(name), wanted) for name in names]


def _sheet(source: str, raw: bytes, wanted: list[str]) -> Sheet:
    # The library's own ranking prefers Windows-1252 for some UTF-8, such as true minus signs.
    readings = charset_normalizer.from_bytes(raw, threshold=math.inf, cp_isolation=ENCODINGS)
    decoded = min(readings, key=lambda reading: ENCODINGS.index(reading.encoding), default=None)
    if decoded is None or "\0" in (content := str(decoded)):
        raise InputError(f"{source}: not a text table. Save it as CSV (UTF-8) or Parquet.")
    if not content.strip():
        raise InputError(f"{source}: the file is empty. It needs a header and a row for each step.")

    lines = re.sub(r"\r+\n?", "\n", content).split("\n", LINES_ABOVE_HEADER + 1)
    top = lines[: LINES_ABOVE_HEADER + 1]
    above = _header(_cells(top, wanted), wanted)
    names, body = re.sub(r"^# +", "", lines[above]), "\n".join(lines[above + 1 :])
    sniffer, is_spaced = csv.Sniffer(), not set(names) & set(SEPARATORS)
    sniffer.preferred = SEPARATORS
    separator = " " if is_spaced else sniffer.sniff(names, "".join(SEPARATORS)).delimiter
    if above or separator != "," or decoded.encoding != "utf_8":
        note = "%s: read as %s, separated by %r, with the header in row %d."
        log.info(note, source, decoded.encoding, separator, above + 1)
    header = next(csv.reader([names.strip(" ")], delimiter=separator, skipinitialspace=True), [])

    def unless_comment(line: re.Match[str]) -> str:
        is_row = not is_spaced and len(next(csv.reader([line[0]], delimiter=separator))) == len(
            header
        )
        return line[0] if is_row else ""

    if "#" in body:
        body = re.sub(r"(?m)^#.*", unless_comment, body)
    if is_spaced:
        body = re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]{2,}|\t", " ", body))
    # The spare last column catches rows with more cells than the header has names.
    cells = pl.read_csv(
        io.StringIO(separator * len(header) + "\n" + body),
        separator=separator,
        has_header=False,
        infer_schema=False,
        truncate_ragged_lines=True,
    )[1:]
    if len(extra := (cells[:, -1].str.strip_chars().str.len_bytes() > 0).arg_true()):
        raise InputError(
            f"{source}, row {above + 2 + extra[0]}: more cells than the header's {len(header)}. "
            f"Put quotes around any cell that contains {separator!r}."
        )
    if is_spaced and len(short := (cells[:, 0].is_not_null() & cells[:, -2].is_null()).arg_true()):
        raise InputError(
            f"{source}, row {above + 2 + short[0]}: fewer cells than the header's {len(header)}, "
            "and spaces cannot show which is missing. Write NA for it."
        )
    return Sheet(source, header, cells[:, :-1], first_row=above + 2)


def read_workbook(path: Path, wanted: list[str]) -> list[Sheet]:
    """Every sheet that has most of the wanted columns. With none wanted, the largest."""
    with needing("excel"):
        import fastexcel

    try:
        book = fastexcel.read_excel(path)
        options = {"header_row": None, "skip_rows": 0, "dtypes": "string"}
        frames = {n: book.load_sheet(n, **options).to_polars() for n in book.sheet_names}  # type: ignore[call-overload]
    except fastexcel.FastExcelError as error:
        raise OSError(error) from error
    sheets = {}
    for name, cells in frames.items():
        top = [list(row) for row in cells.head(LINES_ABOVE_HEADER + 1).fill_null("").rows()]
        if top and (above := _header(top, wanted)) + 1 < len(cells):
            source = f"{path}, sheet {name}" if len(frames) > 1 else str(path)
            sheets[name] = Sheet(source, top[above], cells[above + 1 :], first_row=above + 2)
    if not sheets:
        raise InputError(f"{path}: the workbook is empty. It needs a row for each step.")
    score = {
        n: sum(bool(s.find(w)) for w in wanted) or len(s.rows) / 1e9 for n, s in sheets.items()
    }
    best = sheets[max(score, key=score.__getitem__)]
    kept = {
        name: sheet
        for name, sheet in sheets.items()
        if 2 * score[name] > max(score.values()) >= 1 or sheet is best
    }
    for name in sheets.keys() - kept.keys():
        log.info("%s: sheet %s does not hold the columns, and was skipped.", path, name)
    return list(kept.values())
