"""The cohort's table."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Mapping
from pathlib import Path

from ..errors import LsrError
from ..io.atomic import atomic_path
from .job import Outcome

SUMMARY_VERSION = 1
COLUMNS = ("scan", "status", "slices_corrected", "methods", "seconds", "message", "version")


def check_replaceable(path: Path) -> None:
    """Every run rewrites the table, so what has its name must be such a table."""
    if os.path.lexists(path) and not (path.is_file() and all(c.encode() in path.read_bytes()[:200] for c in COLUMNS)):
        raise LsrError(f"{path} exists and is not a summary by LSR. Move it away, or choose another folder.")


def write_summary(outcomes: Mapping[str, Outcome], path: Path) -> None:
    """One row for each scan. The byte-order mark tells Excel that the text is UTF-8."""
    with atomic_path(path) as partial, partial.open("w", newline="", encoding="utf-8-sig", errors="replace") as file:
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(COLUMNS)
        for name, outcome in outcomes.items():
            figures: tuple[object, ...] = ("", "", "")
            if record := outcome.record:
                methods = " ".join(sorted({entry.method for entry in record.slices}))
                figures = record.slices_changed, methods, round(record.seconds, 1)
            table.writerow(
                [_as_text(f"{name}.lsr"), outcome.status, *figures, _as_text(outcome.message), SUMMARY_VERSION]
            )


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula. One that splits at semicolons may start a cell after any."""
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", cell)
