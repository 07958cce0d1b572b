"""Keep the patient's identity out of messages and logs."""

from __future__ import annotations

import calendar
import logging
import re
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from pydicom import Dataset

from .frames import Frame

IDENTIFIERS = """PatientName OtherPatientNames PatientBirthName PatientMotherBirthName PatientID OtherPatientIDs
    PatientBirthDate AccessionNumber ReferringPhysicianName PerformingPhysicianName OperatorsName""".split()  # noqa: SIM905
SHORTEST_INSIDE = 3  # A shorter part of a name is hidden only where it is a whole word.

_WORD = re.compile(r"[^\W\d_]+|\d+")
_DATE = re.compile(r"(?<![\d.])\d{1,4}([./-])\d{1,2}\1\d{1,4}")
_LONG_NUMBER = re.compile(r"\d{4,}")  # Doses, kernels and phases have fewer digits. Years and IDs do not.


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


def masked(text: str, header: Frame | Dataset, long_numbers: bool = True) -> str:
    """Free text from a header, fit for a message: on one line, with a star for each word that may identify someone.

    Hidden are the parts of the names and IDs in the header, however they are spelled or joined, every date and, with
    `long_numbers`, every number of four digits or more.
    """
    text = unicodedata.normalize("NFKC", text)
    text = _DATE.sub("*", "".join(letter if letter.isprintable() else " " for letter in text))
    values = [header.get(keyword, "") for keyword in IDENTIFIERS]
    values += [item.get("PatientID", "") for item in header.get("OtherPatientIDsSequence", ())]
    secrets = {_plain(word) for value in values for word in _WORD.findall(unicodedata.normalize("NFKC", str(value)))}
    secrets |= _birthday(header, {_plain(word) for word in _WORD.findall(text)})

    def mask(word: re.Match[str]) -> str:
        plain = _plain(word[0])
        hidden = (long_numbers and _LONG_NUMBER.match(word[0])) or any(_reveals(plain, secret) for secret in secrets)
        return "*" if hidden else word[0]

    return _WORD.sub(mask, text).strip()


def _reveals(word: str, secret: str) -> bool:
    """Whether a word is the secret, holds it, or is its beginning, as a field that ran out of room leaves it."""
    unspaced_script = unicodedata.east_asian_width(secret[0]) == "W"
    if unspaced_script or len(secret) >= SHORTEST_INSIDE:
        return secret in word or (len(word) >= SHORTEST_INSIDE and secret.startswith(word))
    return word == secret


def _birthday(header: Frame | Dataset, words: set[str]) -> set[str]:
    """The parts of the birth date, if the words hold its day and its year, as in `12 Mar 57`."""
    born = re.fullmatch(r"(\d{4})\D?(0[1-9]|1[0-2])\D?(\d\d)", str(header.get("PatientBirthDate", "")).strip())
    if not born:
        return set()
    year, month, day = born.groups()
    if _plain(day) not in words or not {_plain(year), _plain(year[2:])} & words:
        return set()
    return {_plain(part) for part in (year[2:], month, day, calendar.month_abbr[int(month)])}


def _plain(word: str) -> str:
    """One spelling for `Müller`, `MULLER` and `Mueller`, and for `0042` and `42`."""
    letters = "".join(c for c in unicodedata.normalize("NFD", word.casefold()) if not unicodedata.combining(c))
    letters = unicodedata.normalize("NFC", letters).translate(str.maketrans({"ø": "o", "æ": "a", "ł": "l", "đ": "d"}))
    return re.sub(r"(?<=[aou])e|^0+(?=\d)", "", letters) or word
