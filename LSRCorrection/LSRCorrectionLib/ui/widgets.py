"""The widgets of the forms in `Resources/UI`, and small aids for working with them from PythonQt."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Protocol

import ctk
import qt
import slicer
from lsr_ct.errors import LsrError

from . import words


class Form(Protocol):
    """`LSRCorrection.ui`."""

    scanGroup: qt.QWidget
    inputSelector: slicer.qMRMLNodeComboBox
    sampleButton: qt.QPushButton
    findingLabel: qt.QLabel
    taskGroup: qt.QWidget
    metalCheckBox: qt.QCheckBox
    truncationCheckBox: qt.QCheckBox
    currentSliceCheckBox: qt.QCheckBox
    hintLabel: qt.QLabel
    applyButton: qt.QPushButton
    cancelButton: qt.QPushButton
    progressGroup: qt.QWidget
    progressBar: qt.QProgressBar
    progressLabel: qt.QLabel
    statusLabel: qt.QLabel
    resultGroup: qt.QWidget
    surfacesButton: qt.QPushButton
    dicomButton: qt.QPushButton
    newsLabel: qt.QLabel
    outlineGroup: qt.QWidget
    outlinesCheckBox: qt.QCheckBox
    legendLabel: qt.QLabel
    windowGroup: qt.QWidget
    softTissueButton: qt.QPushButton
    boneButton: qt.QPushButton
    ownWindowButton: qt.QPushButton
    metalSection: ctk.ctkCollapsibleButton
    maskComboBox: qt.QComboBox
    thresholdGroup: qt.QWidget
    thresholdSlider: qt.QSlider
    thresholdEdit: qt.QLineEdit
    editMaskButton: qt.QPushButton
    fieldSection: ctk.ctkCollapsibleButton
    radiusSlider: qt.QSlider
    radiusEdit: qt.QLineEdit
    centreRightEdit: qt.QLineEdit
    centreAnteriorEdit: qt.QLineEdit
    fovEdit: qt.QLineEdit
    sizeEdit: qt.QLineEdit
    insideComboBox: qt.QComboBox
    referenceSelector: slicer.qMRMLNodeComboBox
    overlaysCheckBox: qt.QCheckBox
    sinogramCheckBox: qt.QCheckBox
    comparisonCheckBox: qt.QCheckBox
    differenceCheckBox: qt.QCheckBox
    threeDCheckBox: qt.QCheckBox
    outputSection: ctk.ctkCollapsibleButton
    sliceGroup: qt.QWidget
    firstSliceEdit: qt.QLineEdit
    sliceSlider: ctk.ctkRangeSlider
    lastSliceEdit: qt.QLineEdit
    sliceRangeLabel: qt.QLabel
    outputSelector: slicer.qMRMLNodeComboBox
    boneEdit: qt.QLineEdit
    greySection: ctk.ctkCollapsibleButton
    airEdit: qt.QLineEdit
    waterEdit: qt.QLineEdit
    advancedSection: ctk.ctkCollapsibleButton
    recipeComboBox: qt.QComboBox
    startComboBox: qt.QComboBox
    stepsEdit: qt.QLineEdit
    modelPathEdit: ctk.ctkPathLineEdit
    versionsLabel: qt.QLabel


class SinogramForm(Protocol):
    """`LSRSinograms.ui`."""

    scannedPicture: qt.QLabel
    completedGroup: qt.QWidget
    completedPicture: qt.QLabel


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
    with contextlib.suppress(ValueError, OverflowError):
        number = int(text) if whole else float(text)
        if math.isfinite(number):
            return number
    raise LsrError(words.not_a_number(text, whole))


def offer(box: qt.QComboBox, labels: dict[str, str], chosen: str) -> None:
    """Fill a combo box with values and their labels, without disturbing one that holds them already."""
    if {box.itemData(index): box.itemText(index) for index in range(box.count)} != labels:
        box.clear()
        for value, label in labels.items():
            box.addItem(label, value)
    box.currentIndex = box.findData(chosen)
