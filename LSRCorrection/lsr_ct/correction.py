"""Correct a finished volume. The panel, the console, the command and the Python functions all end up here."""

from __future__ import annotations

import dataclasses
import time

import numpy as np

from .errors import LsrError
from .metal.segmentation import MetalFinder
from .progress import Progress, silent
from .record import Record
from .result import Result
from .settings import Settings
from .truncation.field import find_field
from .volume.stack import Stack
from .volume.volume import Volume

_LONGEST_PIXEL = 2.5  # times its width
_STEEPEST_TILT_DEG = 35.0
_FEWEST_PIXELS = 16


def correct(
    volume: Volume,
    settings: Settings,
    *,
    mask: np.ndarray | None = None,
    reference: Volume | None = None,
    progress: Progress = silent,
) -> Result:
    """Apply the corrections that `settings` asks for.

    Args:
        mask: Where the metal is, laid out like the voxels.
        reference: An earlier, complete scan of the same patient, from which the field is extended.
    """
    began = time.perf_counter()
    if not (settings.metal or settings.truncation):
        raise LsrError("No correction is chosen. Choose metal, truncation or both.")
    stack, record = Stack(volume, settings), Record(settings=settings)
    _check_slices(stack)
    chosen = stack.chosen(settings.slices)
    field = find_field(stack, settings.fom_radius_mm, settings.fom_centre_mm)
    result = Result(volume=volume, generated=stack.blank(np.uint8), record=record)
    with_metal = []
    if settings.metal:
        finder = MetalFinder(stack, settings.threshold_hu, mask, field)
        with_metal = finder.slices(chosen)
        finder.report(record, with_metal)
        result = dataclasses.replace(result, metal=stack.blank(np.uint8))

    if with_metal or settings.truncation:
        # Importing torch takes a second, which a scan with nothing to correct need not wait for.
        from .metal.volume import correct_metal
        from .pipelines.run import Run
        from .truncation.volume import correct_truncation

        run = Run(record, progress, len(with_metal) + len(chosen) * settings.truncation)
        if with_metal:
            result = correct_metal(run, stack, field, finder, with_metal)
        if settings.truncation:
            record.found |= {"fom_radius_mm": field.radius_mm, "fom_centre_mm": list(stack.to_patient(field.centre))}
            extension = correct_truncation(run, stack.holding(result.volume), field)
            _add_earlier(extension.generated.voxels, extension.widened(_marked(volume, result).generated).voxels)
            implant = result.metal and extension.widened(result.metal)
            result = Result(volume=extension.corrected, generated=extension.generated, metal=implant, record=record)
    if not settings.truncation:
        result = _marked(volume, result)
    record.finish(time.perf_counter() - began)
    marks = result.generated.voxels if record.slices or volume.generated is not None else None
    return dataclasses.replace(result, volume=dataclasses.replace(result.volume, fields=volume.fields, generated=marks))


def _marked(volume: Volume, result: Result) -> Result:
    if volume.generated is not None:
        _add_earlier(result.generated.voxels, volume.generated)
    return result


def _add_earlier(marks: np.ndarray, earlier: np.ndarray) -> None:
    """Keep an earlier run's marks, except where this run made the whole voxel anew."""
    for new, old in zip(marks, earlier, strict=True):
        np.copyto(new, old, where=(old > new) & (new < 100))


def _check_slices(stack: Stack) -> None:
    """Streaks and cupping lie in the plane in which the scanner turned. They cannot be traced in any other."""
    advice = "Use the scanner's original axial series."
    if min(stack.grid.shape) < _FEWEST_PIXELS:
        raise LsrError(f"The axial slices are only {stack.grid.shape[1]} x {stack.grid.shape[0]} pixels. {advice}")
    if max(stack.grid.pixel_mm) > _LONGEST_PIXEL * min(stack.grid.pixel_mm):
        size = " x ".join(f"{mm:.2g}" for mm in stack.grid.pixel_mm)
        raise LsrError(f"Axial pixels of {size} mm show that this is a sagittal or coronal reformat. {advice}")
    if stack.tilt_deg > _STEEPEST_TILT_DEG:
        raise LsrError(f"The slices lie {stack.tilt_deg:.0f} degrees off axial, more than a gantry tilts. {advice}")
