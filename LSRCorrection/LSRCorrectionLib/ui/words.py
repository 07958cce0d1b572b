"""What the panel says."""

from __future__ import annotations

import re
from collections.abc import Sequence

from lsr_ct.errors import DeviceError, LsrError, NextSteps, NotHounsfieldError, OutputExistsError, worded
from packaging.requirements import Requirement
from slicer import vtkMRMLScalarVolumeNode
from slicer.i18n import tr as _

from ..logic import handover, packages, segments
from ..logic.scan import Findings, Scan

_FOR_THE_COMMAND = re.compile(r" \(--[\w-]+ on the command line\)")


def problem(error: LsrError) -> str:
    """An error with a next step that names the panel's controls."""
    next_steps: NextSteps = {
        NotHounsfieldError: _("If this is CT, enter the values of air and water under Grey values."),
        DeviceError: _("Set Device to CPU under Advanced."),
        OutputExistsError: _("Choose another folder."),
    }
    return worded(error, next_steps)


def finding(scan: Scan, findings: Findings) -> str:
    metal = _("No metal was found.")
    if findings.metal:
        where = positions(scan, findings.metal[0], findings.metal[-1])
        metal = _("Metal in {slices} ({where}).").format(slices=_slices(len(findings.metal)), where=where)
    if not findings.cut:
        return f"{metal} {_('The patient lies inside the field.')}"
    return f"{metal} {_('The field cuts the patient in {slices}.').format(slices=_slices(len(findings.cut)))}"


def _slices(count: int) -> str:
    return _("1 slice") if count == 1 else _("{count} slices").format(count=count)


def positions(scan: Scan, first: int, last: int) -> str:
    """Where slices lie, as the bar above an axial view gives it."""
    low, high = sorted(round(scan.world(min(index, scan.stack.count - 1))[2], 1) + 0 for index in (first, last))
    if low == high:
        return _("S {position:g} mm").format(position=low)
    return _("S {low:g} to {high:g} mm").format(low=low, high=high)


def outcome(result: vtkMRMLScalarVolumeNode) -> str:
    """What the run did. The warning on generated anatomy comes first, where no length of notes can push it away."""
    warning = result.GetAttribute(handover.STATEMENT_ATTRIBUTE) or ""
    summary = result.GetAttribute(handover.SUMMARY_ATTRIBUTE) or ""
    return _FOR_THE_COMMAND.sub("", f"{warning} {summary.removesuffix(warning)}".strip())


def legend(segment_ids: Sequence[str]) -> str:
    """Rich text for the outlines that a result has."""
    meanings = {segments.GENERATED: _("mostly generated"), segments.COPIED: _("copied")}
    return " &nbsp; ".join(
        f'<span style="color: #{bytes(round(255 * part) for part in kind.colour).hex()}">&#9632;</span> {meaning}'
        for kind, meaning in meanings.items()
        if kind.name in segment_ids
    )


def time_left(fraction: float | None, seconds: float | None) -> str:
    if seconds is None:
        return _("Starting") if fraction is None else _("Working")
    if seconds < 90:
        return _("About {seconds} s left").format(seconds=max(1, round(seconds)))
    return _("About {minutes} min left").format(minutes=round(seconds / 60))


def install_question(requirements: Sequence[str]) -> str:
    lines = []
    for name in (Requirement(text).name for text in requirements):
        line = _("{name}: about {size} MB").format(name=name, size=packages.DOWNLOAD_MB[name])
        if name == "torch":
            line += _(", or {size} GB with an NVIDIA card").format(size=packages.CUDA_DOWNLOAD_GB)
        if name == "astra-toolbox":
            line += _(". It is optional, and licensed under the GPL, version 3")
        lines.append(line)
    question = _("LSR needs these Python packages. Download and install them into Slicer now? This happens once.")
    return "\n".join([question, "", *lines])


def automatic(value: float) -> str:
    return _("Auto: {value}").format(value=round(value))


def not_a_number(text: str, whole: bool) -> str:
    if whole:
        return _('"{text}" is not a whole number. Correct it, or leave it empty.').format(text=text)
    return _('"{text}" is not a number. Write it like 1200.5, or leave it empty.').format(text=text)


def choice(name: str, value: str) -> str:
    labels = {
        "method": {
            "lsr": _("LSR (learned prior)"),
            "nmar": _("NMAR (nothing learned)"),
            "linear": _("Linear interpolation (nothing learned)"),
            "water-cylinder": _("Classical (generates nothing)"),
        },
        "inside": {
            "auto": _("Remove cupping if there is any"),
            "keep": _("Keep every value"),
            "correct": _("Always remove cupping"),
        },
        "mask": {"threshold": _("Threshold"), "missing": _("A segment that was deleted")},
        "recipe": {"default": _("Default"), "paper": _("As published")},
        "start": {"previous": _("Previous slice"), "encoder": _("Encoder"), "random": _("Random")},
        "device": {"auto": _("Automatic"), "cpu": _("CPU"), "cuda": _("CUDA (NVIDIA graphics card)")},
        "projector": {"torch": _("Built-in"), "astra": _("ASTRA")},
    }
    return labels[name][value]
