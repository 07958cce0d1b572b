"""Remove cupping from a finished volume, and extend its field.

Reprojecting such a volume does not give the measured rays, so this works on the image. A guess at each whole slice
comes from an earlier scan, or else from the prior. Inside the field it only serves to fit a smooth bias.
"""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from ..pipelines.run import Run, hounsfield
from ..record import Record, Result, SliceRecord, silent
from ..volume.stack import Stack
from .cupping import Biases, Evidence, is_cupped, stated_rays
from .extension import GENERATED, Extension, width_to_hold
from .field import Field, cut_slices, find_field
from .outline import Outliner, Painter
from .outpainting import FIRST_VIEWS, Outpainter
from .scan import CutScan

if TYPE_CHECKING:
    from .reference import Reference

REPORTED_SLICES = 8  # encoded between two reports of progress
SAMPLED_SLICES = 5
EXTENDED = 0.05  # the share of generated voxels that shows an earlier extension; metal leaves fewer


class Truncation:
    """The correction of one volume.

    Args:
        chosen: The slices to extend.
        cut: All slices in which the field cuts the patient. The verdict on cupping is that of the whole volume.
        streaked: The slices whose metal has not been corrected.
    """

    def __init__(
        self, run: Run, stack: Stack, field: Field, chosen: list[int], cut: list[int], streaked: list[int]
    ) -> None:
        self._run, self._scan, self._chosen, self._cut = (
            run,
            CutScan(run, stack, field),
            chosen,
            sorted(set(cut) & set(chosen)),
        )
        clean = sorted(set(cut) - set(streaked))
        self._streaked, self._has_metal = not clean, len(clean) < len(cut)
        self._sample = _spread(clean or cut)
        self._reference: Reference | None = None
        self._copied: set[int] = set()
        self._biases = Biases(self._scan, self._guess)
        self._flattens, self._reported = False, 0

    def guide_by(self, stack: Stack) -> None:
        """Take the outside from an earlier scan. Where its own field cuts the patient, that is extended first."""
        from .reference import Reference  # importing scipy.signal takes a second

        run = self._run
        self._reference = reference = Reference(run, self._scan, stack, self._chosen, self._cut)
        self._copied = set(reference.covered)
        field, used = find_field(stack), list(reference.used_slices())
        if run.learned and (cut := cut_slices(stack, field, used)):
            own = Run(Record(settings=dataclasses.replace(run.settings, fov_mm=None, inside="auto")), silent, 0)
            extension = Truncation(own, stack, field, used, cut, []).correct()
            earlier = stack.blank(np.uint8)
            if stack.volume.generated is not None:
                earlier = dataclasses.replace(earlier, voxels=stack.volume.generated)
            whole = extension.result(Result(volume=stack.volume, generated=earlier, record=own.record))
            reference.use(stack.holding(dataclasses.replace(whole.volume, generated=whole.generated.voxels)))
        run.record.found |= {"reference_match": reference.match, "reference_bend_mm": reference.bend_mm}
        run.note(
            f"The outside of {len(self._copied)} of {len(self._chosen)} slices was copied from the reference, which "
            f"correlates with the scan by {reference.match:.2f}."
        )

    def correct(self) -> Extension:
        run = self._run
        guessed = [index for index in self._cut if index not in self._copied]
        cupped, unfit = self._judge(guessed)
        outliner = None
        if guessed and not unfit:
            outliner = self._outline(guessed, cupped=cupped)
            if not outliner.is_reliable:
                outliner, unfit = None, "The field shows too little of the outline"
            else:
                run.record.found["outline_error_mm"] = outliner.error_mm
                run.note(f"The generated outline is expected to be off by about {max(1, outliner.error_mm):.0f} mm.")
        if unfit:
            run.note(f"{unfit}, so nothing was generated outside the field.")
        for index in self._copied.intersection(self._cut) if cupped else ():
            self._biases.fit(index)
            run.report([], 0)
        return self._assemble(outliner, guessed)

    @cached_property
    def _outpainter(self) -> Outpainter:
        return Outpainter(self._run, self._scan)

    def _guess(self, index: int) -> Tensor:
        if self._reference and index in self._copied:
            return self._reference.inside(index)
        return self._outpainter.inside(index)

    def _examine(self, indices: list[int]) -> dict[int, Evidence]:
        for index in indices:
            if index not in self._copied:
                self._outpainter.look({index: FIRST_VIEWS})
                self._outpainter.search(index, self._scan.read)
        return {index: Evidence.of(self._scan, index, self._guess(index)) for index in indices}

    def _judge(self, guessed: list[int]) -> tuple[bool, str | None]:
        """Whether the inside is to be corrected, and why the prior cannot be trusted with these slices, if so."""
        run, scan, unfit = self._run, self._scan, None
        evidence = self._examine([index for index in self._sample if run.learned or index in self._copied])
        if guessed and not run.learned:
            unfit = "A finished volume holds no measured rays to extrapolate"
        elif guessed:
            own = {i: one for i, one in evidence.items() if i not in self._copied} or self._examine(_spread(guessed))
            if cause := self._outpainter.why_not({index: one.unbiased for index, one in own.items()}):
                unfit = f"The model does not fit this scan ({cause})"
                evidence = {index: one for index, one in evidence.items() if index in self._copied}

        rays, inside = stated_rays(scan.stack, scan.field), run.settings.inside
        has_rim = bool(unfit) and any(scan.edge(index).has_rim(scan.read(index)) for index in self._sample)
        marks = scan.stack.volume.generated
        extended = marks is not None and (scan.stack.upright(marks)[self._sample] >= GENERATED).mean() > EXTENDED
        if inside == "auto" and extended:
            cupped = False
        elif inside == "auto":
            cupped = has_rim or (bool(evidence) and is_cupped(list(evidence.values()), rays, streaked=self._streaked))
        else:
            cupped = inside == "correct"
        self._flattens = cupped and bool(unfit)
        if not cupped:
            cause = "The scan shows no bright rim" if not evidence else "The scan shows no clear cupping"
            if inside == "keep":
                cause = "The inside was to be kept"
            elif extended:
                cause = "An earlier run extended this scan"
            elif rays == "complete":
                cause = "The header says that the rays reached past this field"
            elif self._streaked:
                cause = "Metal hides whether the scan is cupped"
            run.note(f"{cause}, so every value inside the field was kept.")
        if self._has_metal and not run.settings.metal and inside != "keep" and (cupped or rays != "complete"):
            run.note("Metal is in the way, so correct it in the same run (--metal on the command line).")
        return cupped, unfit

    def _outline(self, guessed: list[int], *, cupped: bool) -> Outliner:
        """Encode the slices that no reference covers, fit their biases, and estimate their outlines."""
        outpainter, read = self._outpainter, self._biases.fit if cupped else self._scan.read
        planned = outpainter.plan(guessed, biased=cupped)
        for batch in (guessed[first : first + REPORTED_SLICES] for first in range(0, len(guessed), REPORTED_SLICES)):
            outpainter.look({index: planned[index] for index in batch})
            for index in batch:
                outpainter.search(index, read)
                self._run.report([], 1)
        self._reported = len(guessed)
        outliner = Outliner(self._run, self._scan, outpainter, cupped=cupped)
        for index in guessed:
            outliner.see(index, read(index))
            self._run.report([], 0)
        return outliner

    def _inside(self, index: int) -> Tensor | None:
        """A slice's new values inside the field, if it gets any."""
        if index in self._biases:
            return self._biases.unbiased(index)
        if self._flattens and index in self._cut:
            return self._scan.edge(index).flattened(self._scan.read(index))
        return None

    def _image(self, index: int) -> Tensor:
        inside = self._inside(index)
        return self._scan.read(index) if inside is None else inside

    def _assemble(self, outliner: Outliner | None, guessed: list[int]) -> Extension:
        run, scan, reference = self._run, self._scan, self._reference
        reaches_mm = [outliner.reach_mm(index, scan.centre) for index in guessed] if outliner else []
        reach_mm = max([*reaches_mm, reference.reach_mm if reference else 0])
        needed_mm = width_to_hold(max(reach_mm, scan.field.radius_mm * scan.field.circular)) if reach_mm else 0
        extension = Extension(scan.stack, scan.field, run.settings.fov_mm or needed_mm)
        if reach_mm:
            run.record.found["fov_mm"] = extension.fov_mm
        if 2 * reach_mm > extension.fov_mm:
            run.note(f"The patient reaches past the chosen {extension.fov_mm:g} mm, and needs {needed_mm:g}.")
        painter = outliner and Painter(run, scan, extension, outliner, [self._image(i) for i in _spread(guessed)])

        drawn, total_hu, count, largest_hu = set(guessed), 0.0, 0, 0.0
        for done, index in enumerate(self._chosen):
            inside, method, misfit_hu = self._inside(index), None, None
            image = scan.read(index) if inside is None else inside
            if inside is not None:
                method = "lsr" if index in self._biases else "flatten"
                change_hu = abs(
                    extension.write_inside(index, hounsfield(inside[0]), scan.edge(index).known.cpu().numpy())
                )
                total_hu, count = total_hu + float(change_hu.sum()), count + change_hu.size
                largest_hu = max(largest_hu, float(change_hu.max(initial=0)))
            if reference and index in self._copied:
                method = "reference"
                extension.write_outside(index, *reference.outside(index, extension, image))
            elif painter:
                extension.write_outside(index, painter.paint(index, image, is_cut=index in drawn), GENERATED)
                method, misfit_hu = "lsr", self._outpainter.misfit_hu(index, image)
            steps = self._outpainter.steps.get(index, 0) if method == "lsr" else 0
            entry = SliceRecord(index=index, task="truncation", method=method or "", misfit_hu=misfit_hu, steps=steps)
            run.report([entry] if method else [], done >= self._reported)
        if count:
            run.record.found |= {"inside_change_hu": total_hu / count, "largest_inside_change_hu": largest_hu}
            run.note(
                f"Removing cupping changed tissue by {total_hu / count:.0f} HU on average, {largest_hu:.0f} at most."
            )
        return extension


def _spread(indices: list[int]) -> list[int]:
    """A few of these slices, evenly spread."""
    return sorted({indices[int((k + 0.5) * len(indices) / SAMPLED_SLICES)] for k in range(SAMPLED_SLICES)})
