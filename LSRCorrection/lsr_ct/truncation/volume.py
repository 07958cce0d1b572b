"""Remove cupping from a finished volume, and extend its field.

Reprojecting such a volume does not give the measured rays, so this works on the image. A guess at each whole slice
comes from an earlier scan, or else from the prior. Inside the field it only serves to fit a smooth bias.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from ..prior.prior import Prior
from ..record import Advance, SliceRecord
from ..settings import Settings
from ..tomo.units import hounsfield
from .cupping import Biases, Evidence, is_cupped, stated_rays
from .extension import GENERATED, Extension, width_to_hold
from .outline import Outliner, Painter
from .outpainting import FIRST_VIEWS, Outpainter
from .scan import CutScan

if TYPE_CHECKING:
    from .reference import Reference

REPORTED_SLICES = 8  # encoded between two reports of progress
SAMPLED_SLICES = 5
EXTENDED = 0.05  # the share of generated voxels that shows an earlier extension; metal leaves fewer


@dataclass(frozen=True)
class Verdict:
    """What a sample of the slices shows.

    Attributes:
        cupped: The inside is to be corrected.
        unfit: Why the prior cannot be trusted with the slices that no reference covers, if so.
        notes: Sentences for the user.
    """

    cupped: bool
    unfit: str | None
    notes: list[str]


@dataclass(frozen=True)
class Extended:
    """The extended volume, and what goes into its `Record` under the same names."""

    extension: Extension
    slices: list[SliceRecord]
    found: dict[str, float]
    notes: list[str]


class Truncation:
    """The correction of one volume: `judge`, `outline`, and then `assemble`. Each chosen slice advances by one.

    Args:
        prior: `None` for a classical method.
        chosen: The slices to extend.
        cut: All slices in which the field cuts the patient. The verdict on cupping is that of the whole volume.
        streaked: The slices whose metal has not been corrected.
        reference: An earlier scan, from which the outside is copied where it reaches.
    """

    def __init__(
        self,
        scan: CutScan,
        settings: Settings,
        prior: Prior | None,
        chosen: list[int],
        cut: list[int],
        streaked: list[int],
        reference: Reference | None = None,
    ) -> None:
        self._scan, self._settings, self._chosen, self._reference = scan, settings, chosen, reference
        self._cut = sorted(set(cut) & set(chosen))
        self._copied = set(reference.covered if reference else ())
        self._guessed = [index for index in self._cut if index not in self._copied]
        clean = sorted(set(cut) - set(streaked))
        self._streaked, self._has_metal = not clean, len(clean) < len(cut)
        self._sample = _spread(clean or cut)
        self._biases = Biases(scan, self._guess)
        if prior:
            self._outpainter = Outpainter(prior, settings, scan)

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

    def judge(self) -> Verdict:
        settings, scan, guessed, unfit, notes = self._settings, self._scan, self._guessed, None, []
        evidence = self._examine([index for index in self._sample if settings.is_learned or index in self._copied])
        if guessed and not settings.is_learned:
            unfit = "A finished volume holds no measured rays to extrapolate"
        elif guessed:
            own = {i: one for i, one in evidence.items() if i not in self._copied} or self._examine(_spread(guessed))
            if cause := self._outpainter.why_not({index: one.unbiased for index, one in own.items()}):
                unfit = f"The model does not fit this scan ({cause})"
                evidence = {index: one for index, one in evidence.items() if index in self._copied}

        rays, inside = stated_rays(scan.stack, scan.field), settings.inside
        has_rim = bool(unfit) and any(scan.edge(index).has_rim(scan.read(index)) for index in self._sample)
        marks = scan.stack.volume.generated
        extended = marks is not None and (scan.stack.upright(marks)[self._sample] >= GENERATED).mean() > EXTENDED
        if inside == "auto" and extended:
            cupped = False
        elif inside == "auto":
            cupped = has_rim or (bool(evidence) and is_cupped(list(evidence.values()), rays, streaked=self._streaked))
        else:
            cupped = inside == "correct"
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
            notes.append(f"{cause}, so every value inside the field was kept.")
        if self._has_metal and not settings.metal and inside != "keep" and (cupped or rays != "complete"):
            notes.append("Metal is in the way, so correct it in the same run (--metal on the command line).")
        return Verdict(cupped, unfit, notes)

    def outline(self, verdict: Verdict, advance: Advance) -> Outliner | None:
        """Encode the slices that no reference covers, fit their biases, and estimate their outlines."""
        guessed, cupped = self._guessed, verdict.cupped
        if verdict.unfit or not guessed:
            return None
        outpainter, read = self._outpainter, self._biases.fit if cupped else self._scan.read
        planned = outpainter.plan(guessed, biased=cupped)
        for batch in (guessed[first : first + REPORTED_SLICES] for first in range(0, len(guessed), REPORTED_SLICES)):
            outpainter.look({index: planned[index] for index in batch})
            for index in batch:
                outpainter.search(index, read)
                advance(1)
        outliner = Outliner(self._scan, outpainter, cupped=cupped)
        for index in guessed:
            outliner.see(index, read(index))
            advance(0)
        return outliner

    def _inside(self, index: int, verdict: Verdict) -> Tensor | None:
        """A slice's new values inside the field, if it gets any."""
        if index in self._biases:
            return self._biases.unbiased(index)
        if verdict.cupped and verdict.unfit and index in self._cut:
            return self._scan.edge(index).flattened(self._scan.read(index))
        return None

    def _image(self, index: int, verdict: Verdict) -> Tensor:
        inside = self._inside(index, verdict)
        return self._scan.read(index) if inside is None else inside

    def assemble(self, verdict: Verdict, outliner: Outliner | None, advance: Advance) -> Extended:
        """Write each slice's inside and outside into a grid that holds the patient."""
        settings, scan, reference, guessed = self._settings, self._scan, self._reference, self._guessed
        slices, found, notes, unfit = [], {}, [], verdict.unfit
        reported = len(guessed) if outliner else 0
        if outliner and outliner.is_reliable:
            found["outline_error_mm"] = outliner.error_mm
            notes.append(f"The generated outline is expected to be off by about {max(1, outliner.error_mm):.0f} mm.")
        elif outliner:
            outliner, unfit = None, "The field shows too little of the outline"
        if unfit:
            notes.append(f"{unfit}, so nothing was generated outside the field.")
        for index in self._copied.intersection(self._cut) if verdict.cupped else ():
            self._biases.fit(index)
            advance(0)

        reaches_mm = [outliner.reach_mm(index, scan.centre) for index in guessed] if outliner else []
        reach_mm = max([*reaches_mm, reference.reach_mm if reference else 0])
        needed_mm = width_to_hold(max(reach_mm, scan.field.radius_mm * scan.field.circular)) if reach_mm else 0
        extension = Extension(scan.stack, scan.field, settings.fov_mm or needed_mm)
        if reach_mm:
            found["fov_mm"] = extension.fov_mm
        if 2 * reach_mm > extension.fov_mm:
            notes.append(f"The patient reaches past the chosen {extension.fov_mm:g} mm, and needs {needed_mm:g}.")
        painter = outliner and Painter(scan, extension, outliner, [self._image(i, verdict) for i in _spread(guessed)])

        drawn, total_hu, count, largest_hu = set(guessed), 0.0, 0, 0.0
        for done, index in enumerate(self._chosen):
            inside, method, misfit_hu = self._inside(index, verdict), None, None
            image = scan.read(index) if inside is None else inside
            if inside is not None:
                method = "lsr" if index in self._biases else "flatten"
                change_hu = abs(
                    extension.write_inside(
                        index, hounsfield(inside[0]).cpu().numpy(), scan.edge(index).known.cpu().numpy()
                    )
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
            slices += [entry] if method else []
            advance(done >= reported)
        if count:
            found |= {"inside_change_hu": total_hu / count, "largest_inside_change_hu": largest_hu}
            notes.append(
                f"Removing cupping changed tissue by {total_hu / count:.0f} HU on average, {largest_hu:.0f} at most."
            )
        return Extended(extension, slices, found, notes)


def _spread(indices: list[int]) -> list[int]:
    """A few of these slices, evenly spread."""
    return sorted({indices[int((k + 0.5) * len(indices) / SAMPLED_SLICES)] for k in range(SAMPLED_SLICES)})
