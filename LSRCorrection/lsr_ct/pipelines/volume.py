"""Correct a finished volume. The panel, the console, the command and the Python functions all end up here."""

from __future__ import annotations

import dataclasses
import time

import numpy as np

from ..errors import LsrError, NotHounsfieldError
from ..metal.segmentation import MetalFinder
from ..record import Progress, Record, Result, silent
from ..settings import TRUNCATION_METHODS, Settings
from ..truncation.extension import Extension, keep_marks, squared
from ..truncation.field import Field, cut_slices, find_field
from ..volume.stack import Stack
from ..volume.volume import Volume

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
    if settings.truncation:
        _check_truncation(settings)
    elif reference is not None:
        raise LsrError(
            "A reference only serves to extend the field. Choose truncation too, or leave the reference out."
        )
    stack, record = Stack(volume, settings), Record(settings=settings)
    _check_slices(stack)
    chosen = list(stack.chosen(settings.slices))
    field = find_field(stack, settings.fom_radius_mm, settings.fom_centre_mm)
    cut = cut_slices(stack, field, range(stack.count)) if settings.truncation else []
    if set(cut).isdisjoint(chosen):
        cut = []
    if settings.truncation or field.source == "given":
        _report_field(record, stack, field, is_cut=bool(cut))
    earlier = reference and _reference_stack(reference, settings)
    result = Result(volume=volume, generated=stack.blank(np.uint8), record=record)
    finder, with_metal = MetalFinder(stack, settings.threshold_hu, mask, field), []
    if settings.metal:
        with_metal = finder.slices(chosen)
        finder.report(record, with_metal)
        result = dataclasses.replace(result, metal=stack.blank(np.uint8))

    if with_metal and settings.as_published:
        from . import paper

        result = paper.correct_metal(stack, finder, with_metal, record, progress)
    elif with_metal or cut:
        # Importing torch takes a second, which a scan with nothing to correct need not wait for.
        from ..metal.volume import correct_metal
        from ..truncation.volume import Truncation
        from .run import Run

        run = Run(record, progress, len(with_metal) + len(chosen) * bool(cut))
        if with_metal:
            result = correct_metal(run, stack, field, finder, with_metal)
    if volume.generated is not None:
        keep_marks(result.generated.voxels, volume.generated)
    if cut:
        streaked = sorted(set(finder.slices(cut)) - set(with_metal))
        repaired = stack.holding(dataclasses.replace(volume, voxels=result.volume.voxels))
        truncation = Truncation(run, repaired, field, chosen, cut, streaked)
        if earlier:
            truncation.guide_by(earlier)
        result = truncation.correct().result(result)
    elif settings.truncation and settings.fov_mm:
        result = Extension(stack.holding(result.volume), field, settings.fov_mm).result(result)
    if settings.truncation and settings.size:
        result = squared(result, stack, settings.size)
    record.finish(time.perf_counter() - began)
    return _with_header(result, volume)


def _check_truncation(settings: Settings) -> None:
    settings.method_for(TRUNCATION_METHODS)
    if settings.recipe == "paper":
        raise LsrError(
            "The paper's recipe needs measured rays, and a finished volume has none. "
            "Choose the default recipe, or correct the sinogram."
        )


def _reference_stack(reference: Volume, settings: Settings) -> Stack:
    """The reference in HU, or else on the grey scale that was given for the scan."""
    try:
        try:
            return Stack(reference, Settings())
        except NotHounsfieldError as error:
            if settings.air is None:
                raise LsrError(f"{error.args[0]} Give a CT scan in HU.") from error
            return Stack(reference, Settings(air=settings.air, water=settings.water))
    except LsrError as error:
        raise LsrError(f"The reference cannot be used. {error}") from error


def _report_field(record: Record, stack: Stack, field: Field, *, is_cut: bool) -> None:
    record.notes.append(field.describe(stack))
    if field.circular and field.source != "image":
        record.found |= {"fom_radius_mm": field.radius_mm, "fom_centre_mm": list(stack.to_patient(field.centre))}
    if record.settings.truncation and not is_cut:
        if field.source == "image":
            record.notes.append("Nothing was extended. If a field does cut the patient, give its radius and centre.")
        else:
            record.notes.append("The patient lies inside the field, so nothing was extended.")


def _with_header(result: Result, source: Volume) -> Result:
    """The result with a volume that carries its own map and fields, so that it can be corrected again."""
    is_marked = bool(result.record.slices) or source.generated is not None
    fields = source.fields
    if fields and result.volume.voxels.shape != source.voxels.shape:
        fields = dataclasses.replace(fields, reconstruction_diameter_mm=None, reconstruction_centre_mm=None)
    volume = dataclasses.replace(result.volume, fields=fields, generated=result.generated.voxels if is_marked else None)
    return dataclasses.replace(result, volume=volume)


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
