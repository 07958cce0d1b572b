"""Small aids for working with Qt's widgets from PythonQt."""

from __future__ import annotations

import math
from collections.abc import Callable

import qt
from lsr_ct.errors import LsrError

from . import words


class WheelGuard(qt.QObject):
    """Lets the wheel scroll the panel, and never change the control that happens to lie under the pointer."""

    def eventFilter(self, watched: qt.QObject, event: qt.QEvent) -> bool:
        if event.type() != qt.QEvent.Wheel:
            return False
        event.ignore()
        return True


def connect(sender: qt.QObject, signal: str, slot: Callable[[], None]) -> None:
    """PythonQt answers a wrong signal with `False`, and the control would then be dead without a word."""
    if not sender.connect(signal, slot):
        raise RuntimeError(f"{sender.name} has no signal {signal}")


def parse_number(text: str, whole: bool) -> float | None:
    """`None` for an empty field. A comma is refused, since 1,800 is two different numbers."""
    if not text.strip():
        return None
    try:
        if math.isfinite(number := int(text) if whole else float(text)):
            return number
    except (ValueError, OverflowError):
        pass
    raise LsrError(words.not_a_number(text, whole))


def offer(box: qt.QComboBox, labels: dict[str, str], chosen: str) -> None:
    """Fill a combo box with values and their labels, without disturbing one that holds them already."""
    if {box.itemData(index): box.itemText(index) for index in range(box.count)} != labels:
        box.clear()
        for value, label in labels.items():
            box.addItem(label, value)
    box.currentIndex = box.findData(chosen)
