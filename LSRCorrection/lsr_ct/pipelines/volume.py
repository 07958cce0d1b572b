"""Correct a finished volume. The panel, the console, the command and the Python functions all end up here."""

from __future__ import annotations

import dataclasses
import time
from typing import TYPE_CHECKING

import numpy as np

from ..errors import LsrError, NotHounsfieldError
from ..metal.segmentation import MetalFinder
from ..record import Advance, Progress, Record, Result, silent
from ..settings import TRUNCATION_METHODS, Settings
from ..truncation.extension import keep_marks, padded, squared
from ..truncation.field import Field, cut_slices, find_field
from ..volume.stack import Stack
from ..volume.volume import Volume

if TYPE_CHECKING:  # Importing torch takes a second, which a scan with nothing to correct need not wait for.
    from ..metal.volume import MetalInVolume
    from ..tomo.backends import Backend
    from ..truncation.reference import Reference
    from ..truncation.scan import CutScan

_LONGEST_PIXEL = 2.5  # times its width; longer ones are the slice spacing of a reformat
_STEEPEST_TILT_DEG = 35.0  # gantries tilt by up to 30
_FEWEST_PIXELS = 16  # along a side of a slice; fewer are the slices of a slab that is stored on its side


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
    stack = Stack(volume, settings)
    _check_slices(stack)
    record = Record(settings=settings)

    # 1. Find what there is to correct.
    chosen = list(stack.chosen(settings.slices))
    field = find_field(stack, settings.fom_radius_mm, settings.fom_centre_mm)
    cut = cut_slices(stack, field, range(stack.count)) if settings.truncation else []
    if set(cut).isdisjoint(chosen):
        cut = []
    if settings.truncation or field.source == "given":
        _report_field(record, stack, field, is_cut=bool(cut))
    earlier = _reference_stack(reference, settings) if reference else None
    finder = MetalFinder(stack, settings.threshold_hu, mask, field)
    with_metal = finder.slices(chosen) if settings.metal else []
    result = Result(volume=volume, generated=stack.blank(np.uint8), record=record)
    if settings.metal:
        finder.report(record, with_metal)
        result = dataclasses.replace(result, metal=stack.blank(np.uint8))

    # 2. Remove the metal's artifacts.
    if with_metal and settings.as_published:
        from .. import paper

        result = paper.correct_metal(stack, finder, with_metal, record, progress)
    elif with_metal or cut:
        from ..metal.volume import MetalInVolume
        from .batching import Tally, load_metal_networks, load_prior, open_backend

        backend = open_backend(record)
        tally = Tally(progress, len(with_metal) + len(chosen) * bool(cut))
        tally.advance(0)
        if with_metal:
            networks = load_metal_networks(record, backend)
            in_volume = MetalInVolume(stack, field, finder, with_metal, settings, backend, networks)
            result = _remove_metal(in_volume, stack, with_metal, record, backend, tally.advance)
            del in_volume  # its projectors are large
    if volume.generated is not None:
        keep_marks(result.generated.voxels, volume.generated)

    # 3. Remove the cupping and extend the field.
    if cut:
        from ..truncation.scan import CutScan
        from ..truncation.volume import Truncation

        streaked = sorted(set(finder.slices(cut)) - set(with_metal))
        scan = CutScan(stack.holding(dataclasses.replace(volume, voxels=result.volume.voxels)), field, backend)
        guide = _register(earlier, scan, chosen, cut, record, tally.advance) if earlier else None
        prior = None if guide and set(cut) <= set(guide.covered) else load_prior(record, backend)
        extended = Truncation(scan, settings, prior, chosen, cut, streaked, guide).correct(tally.advance)
        record.slices += extended.slices
        record.found |= extended.found
        record.notes += extended.notes
        result = extended.extension.result(result)
    elif settings.truncation and settings.fov_mm:
        result = padded(result, stack, field, settings.fov_mm)
    if settings.truncation and settings.size:
        result = squared(result, stack, settings.size)
    record.finish(time.perf_counter() - began)
    return _with_header(result, volume)


def _remove_metal(
    in_volume: MetalInVolume, stack: Stack, indices: list[int], record: Record, backend: Backend, advance: Advance
) -> Result:
    """Only `indices`, the slices with metal, are touched. Each advances by one."""
    from ..metal.volume import apart_from
    from .batching import batches

    volume = stack.blank(stack.voxels.dtype)
    volume.voxels[:] = stack.volume.voxels
    generated = stack.blank(np.uint8)
    implant = stack.blank(np.uint8)
    records = []
    without_streaks = []
    for batch in batches(indices, stack.positions_mm, stack.grid.shape, backend, in_volume.corrector.searcher):
        stored, corrected = in_volume.correct(batch)
        stack.upright(volume.voxels)[batch] = stored.voxels
        stack.upright(generated.voxels)[batch] = stored.generated
        stack.upright(implant.voxels)[batch] = stored.implant
        records += corrected.records
        without_streaks += corrected.without_streaks
        advance(len(batch))

    streaked = [entry.index for entry in records if entry.index not in without_streaks]
    left = apart_from(streaked, without_streaks, stack.positions_mm)
    stack.upright(volume.voxels)[left] = stack.voxels[left]
    stack.upright(generated.voxels)[left] = 0
    record.slices += [entry for entry in records if entry.index not in left]
    record.account_for_metal(indices, left)
    return Result(volume=volume, generated=generated, metal=implant, record=record)


def _register(
    earlier: Stack, scan: CutScan, chosen: list[int], cut: list[int], record: Record, advance: Advance
) -> Reference:
    """Lay an earlier scan onto this one. Where its own field cuts the patient, that is extended first."""
    from ..truncation.reference import Reference  # importing scipy.signal takes another second
    from ..truncation.scan import CutScan
    from ..truncation.volume import Truncation
    from .batching import load_prior

    reference = Reference(scan, earlier, chosen, sorted(set(cut) & set(chosen)), advance)
    field = find_field(earlier)
    used = list(reference.used_slices())
    own_cut = cut_slices(earlier, field, used)
    if own_cut and (prior := load_prior(record, scan.backend)):
        settings = dataclasses.replace(record.settings, fov_mm=None, inside="auto")
        truncation = Truncation(CutScan(earlier, field, scan.backend), settings, prior, used, own_cut, [])
        extension = truncation.correct(lambda _: advance(0)).extension
        marks = earlier.blank(np.uint8)
        if earlier.volume.generated is not None:
            marks = dataclasses.replace(marks, voxels=earlier.volume.generated)
        whole = extension.result(Result(volume=earlier.volume, generated=marks, record=record))
        reference.use(earlier.holding(dataclasses.replace(whole.volume, generated=whole.generated.voxels)))
    record.found |= {"reference_match": reference.match, "reference_bend_mm": reference.bend_mm}
    record.notes.append(
        f"The outside of {len(reference.covered)} of {len(chosen)} slices was copied from the reference, which "
        f"correlates with the scan by {reference.match:.2f}."
    )
    return reference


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
