"""Keep the patient's identity out of messages and logs."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from pydicom import Dataset


@contextmanager
def quietly() -> Iterator[None]:
    """Silence pydicom, whose complaints about a header quote the values in it."""
    logger = logging.getLogger("pydicom")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.disabled = was_disabled


def description(header: Dataset) -> str:
    """The series description on one line, without the name or ID that some systems put into it."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(header.get("SeriesDescription") or ""))
    words = [str(header.get("PatientID") or ""), *re.split(r"[\^=,\s]+", str(header.get("PatientName") or ""))]
    for word in sorted((word for word in words if len(word) > 1), key=len, reverse=True):
        text = re.sub(re.escape(word), "*", text, flags=re.IGNORECASE)
    return text.strip()
