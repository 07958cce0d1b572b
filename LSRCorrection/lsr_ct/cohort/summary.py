"""The cohort's table. A run brings its own rows up to date, and keeps every other row and column."""

from __future__ import annotations

import csv
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path

from ..errors import LsrError
from ..io.outputs import atomic_path
from .job import Outcome

SUMMARY_VERSION = 1
COLUMNS = ("scan", "status", "slices_corrected", "methods", "seconds", "message", "version")
NUMBER_COLUMNS = ("slices_corrected", "seconds", "version")
FINISHED = ("corrected", "unchanged")

Row = list[str | float]


def read_summary(path: Path) -> tuple[list[str], list[Row]]:
    """The columns and rows of an earlier table, also as a spreadsheet has saved it. Nothing else is ever replaced."""
    if not os.path.lexists(path):
        return list(COLUMNS), []
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise LsrError(f"{path} is not in UTF-8. Save it as 'CSV UTF-8', or move it away.") from None
    except OSError:
        text = ""
    for separator in ",;\t":
        try:
            columns, *rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
        except (csv.Error, ValueError):
            continue
        if set(COLUMNS) <= set(columns):
            return columns, [[*row, *[""] * (len(columns) - len(row))] for row in rows if any(row)]
    raise LsrError(f"{path} exists and is not a summary by LSR. Move it away, or choose another folder.")


def write_summary(outcomes: Mapping[str, Outcome], path: Path) -> None:
    """Enter the outcomes into the table. The byte-order mark tells Excel that the text is UTF-8."""
    columns, rows = read_summary(path)
    place = {column: columns.index(column) for column in COLUMNS}
    by_scan = {_bare(str(row[place["scan"]])): row for row in rows}
    for name, outcome in outcomes.items():
        scan = _as_text(f"{name}.lsr".encode(errors="replace").decode())
        row = by_scan.get(_bare(scan))
        if row is None:
            row = [""] * len(columns)
            rows.append(row)
        cells = _cells(outcome, {column: str(row[index]) for column, index in place.items()})
        for column, value in {"scan": scan, "version": SUMMARY_VERSION, **cells}.items():
            row[place[column]] = value
    for row in rows:  # Numbers that were read as text go back without quotes.
        for column in NUMBER_COLUMNS:
            if re.fullmatch(r"\d+(\.\d+)?", cell := str(row[place[column]])):
                row[place[column]] = float(cell) if "." in cell else int(cell)
    with atomic_path(path) as partial, partial.open("w", newline="", encoding="utf-8-sig", errors="replace") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([columns, *rows])


def _cells(outcome: Outcome, earlier: Mapping[str, str]) -> dict[str, str | float]:
    """The cells that change. Those of an earlier result stay for as long as that result does."""
    if earlier["status"] and outcome.status == "not run":
        return {}
    if record := outcome.record:
        same_run = earlier["seconds"].replace(",", ".").removesuffix(".0") == f"{record.seconds:.1f}".removesuffix(".0")
        if outcome.skipped and same_run and earlier["status"] not in ("failed", "skipped", "not run"):
            return {}  # The user may have added to the message.
        return {
            "status": outcome.status,
            "slices_corrected": record.slices_changed,
            "methods": " ".join(sorted({entry.method for entry in record.slices})),
            "seconds": round(record.seconds, 1),
            "message": _as_text(outcome.message),
        }
    before = f"Earlier: {earlier['status']}. {earlier['message']}" if earlier["status"] in FINISHED else ""
    before = before or "".join(earlier["message"].partition("Earlier: ")[1:])
    return {"status": outcome.status, "message": _as_text(f"{outcome.message} {before}".strip())}


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula. One that splits at semicolons may start a cell after any."""
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", cell)


def _bare(cell: str) -> str:
    """The name in a cell, whether or not a spreadsheet has taken the mark of `_as_text` off."""
    return re.sub(r"^'(?=[\s\"]*[=+\-@])", "", cell)
