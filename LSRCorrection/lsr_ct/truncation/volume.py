"""Remove cupping from a finished volume, and extend its field.

Reprojecting such a volume does not give the measured rays, so this works on the image. A guess at each whole slice
comes from an earlier scan, or else from the prior. Inside the field it only serves to fit a smooth bias.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from ..prior.prior import Prior
from ..prior.skin import load_skin
from ..record import Advance, SliceMethod, SliceRecord
from ..settings import Settings
from ..tomo.units import hounsfield
from ..volume.volume import WHOLLY_GENERATED
from .cupping import Evidence, StatedRays, fit_bias, is_cupped, pooled_bias, stated_rays
from .extension import Extension, width_to_hold
from .outline import Outline, Skin, estimate_skin, join_outlines
from .outpainting import FIRST_PASSES, Outpainter
from .painting import Painter, typical_couch
from .scan import CutScan

if TYPE_CHECKING:
    from .reference import Reference

REPORTED_SLICES = 8  # encoded between two reports of progress
SAMPLED_SLICES = 5
EXTENDED = 0.05  # the share of generated voxels that shows an earlier extension; metal leaves fewer


@dataclass(frozen=True)
class Extended:
    """The extended volume, and what goes into its `Record` under the same names."""

    extension: Extension
    slices: list[SliceRecord]
    found: dict[str, float]
    notes: list[str]


class Truncation:
    """The correction of one volume, which `correct` carries out once.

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
        self._scan = scan
        self._settings = settings
        self._reference = reference
        self._chosen = chosen
        self._cut = sorted(set(cut) & set(chosen))
        self._copied = set(reference.covered if reference else ())
        self._guessed = [index for index in self._cut if index not in self._copied]
        clean = sorted(set(cut) - set(streaked))
        self._all_streaked = not clean
        self._has_metal = len(clean) < len(cut)
        self._sample = _spread(clean or cut)
        if prior:
            self._outpainter = Outpainter(prior, settings, scan)
            self._skin_network = load_skin(scan.backend.device)
        self._fits: dict[int, Tensor] = {}
        self._flattened: set[int] = set()
        self._notes: list[str] = []
        self._found: dict[str, float] = {}

    def correct(self, advance: Advance) -> Extended:
        """Each chosen slice advances by one."""
        evidence = self._examine([i for i in self._sample if self._settings.is_learned or i in self._copied])
        unfit = self._why_not_generate(evidence)
        cupped = self._judge_inside({i: one for i, one in evidence.items() if not unfit or i in self._copied})
        generated = [] if unfit else self._guessed
        if unfit:
            self._notes.append(f"{unfit}, so nothing was generated outside the field.")
        if generated:
            self._encode(cupped, advance)
        if cupped:
            self._flattened = set(self._guessed) - set(generated)
            for index in sorted(set(self._cut) - self._flattened):
                self._fits[index] = fit_bias(self._scan, index, self._scan.read(index), self._guess(index))
                advance(0)
        outlines = self._outlines(cupped, advance) if generated else {}
        extension = self._widen(outlines)
        slices = self._write(extension, outlines, lambda index: advance(int(index not in generated)))
        return Extended(extension, slices, self._found, self._notes)

    def _guess(self, index: int) -> Tensor:
        if self._reference and index in self._copied:
            return self._reference.inside(index)
        return self._outpainter.inside(index)

    def _image(self, index: int) -> Tensor:
        """A slice with the values that it gets inside the field."""
        image = self._scan.read(index)
        edge = self._scan.edge(index)
        if index in self._fits:
            return edge.unbiased(image, pooled_bias(self._scan, index, self._fits), self._guess(index))
        return edge.flattened(image) if index in self._flattened else image

    def _examine(self, indices: list[int]) -> dict[int, Evidence]:
        for index in indices:
            if index not in self._copied:
                self._outpainter.encode({index: FIRST_PASSES})
                self._outpainter.search(index, self._scan.read)
        return {index: Evidence.of(self._scan, index, self._guess(index)) for index in indices}

    def _why_not_generate(self, evidence: dict[int, Evidence]) -> str | None:
        """Why the prior cannot be trusted with the slices that no reference covers, if so."""
        if not self._guessed:
            return None
        if not self._settings.is_learned:
            return "A finished volume holds no measured rays to extrapolate"
        own = {i: one for i, one in evidence.items() if i not in self._copied} or self._examine(_spread(self._guessed))
        cause = self._outpainter.why_not({index: one.unbiased for index, one in own.items()})
        return cause and f"The model does not fit this scan ({cause})"

    def _judge_inside(self, evidence: dict[int, Evidence]) -> bool:
        """Whether the inside is to be corrected. Sampled slices without a trusted guess can only show a rim."""
        scan = self._scan
        inside = self._settings.inside
        rays = stated_rays(scan.stack, scan.field)
        marks = scan.stack.volume.generated
        sampled = (
            evidence.get(index) or Evidence.of(scan, index, scan.edge(index).flattened(scan.read(index)))
            for index in self._sample
        )
        if inside != "auto":
            kept = "The inside was to be kept" if inside == "keep" else None
        elif marks is not None and (scan.stack.upright(marks)[self._sample] >= WHOLLY_GENERATED).mean() > EXTENDED:
            kept = "An earlier run extended this scan"
        # A rim overrules the header, which registration may have copied from another scan.
        elif any(one.rim for one in sampled) or self._is_cupped(evidence, rays):
            kept = None
        elif rays == "complete":
            kept = "The header says that the rays reached past this field"
        elif self._all_streaked:
            kept = "Metal hides whether the scan is cupped"
        else:
            kept = "The scan shows no clear cupping" if evidence else "The scan shows no bright rim"
        if kept:
            self._notes.append(f"{kept}, so every value inside the field was kept.")
        if self._has_metal and not self._settings.metal and inside != "keep" and not (kept and rays == "complete"):
            self._notes.append("Metal is in the way, so correct it in the same run (--metal on the command line).")
        return not kept

    def _is_cupped(self, evidence: dict[int, Evidence], rays: StatedRays) -> bool:
        """The prior knows trunks, so in a head or a limb its own error would pass for a bias."""
        skins = [self._skin(i, one.unbiased, cupped=False) for i, one in evidence.items() if i not in self._copied]
        is_misjudged = bool(skins) and bool(np.median([skin.trunk for skin in skins]) < 0.5)
        return is_cupped(list(evidence.values()), rays, doubted=self._all_streaked or is_misjudged)

    def _skin(self, index: int, image: Tensor, *, cupped: bool) -> Skin:
        prior = partial(self._outpainter.sample, index)
        return estimate_skin(self._skin_network, self._scan, index, image, prior, cupped=cupped)

    def _encode(self, cupped: bool, advance: Advance) -> None:
        """Have the prior's image made for the slices that no reference covers. Each advances by one."""

        def unbiased(index: int) -> Tensor:
            return Evidence.of(self._scan, index, self._guess(index)).unbiased if cupped else self._scan.read(index)

        planned = self._outpainter.plan(self._guessed, biased=cupped)
        for first in range(0, len(self._guessed), REPORTED_SLICES):
            batch = self._guessed[first : first + REPORTED_SLICES]
            self._outpainter.encode({index: planned[index] for index in batch})
            for index in batch:
                self._outpainter.search(index, unbiased)
                advance(1)

    def _outlines(self, cupped: bool, advance: Advance) -> dict[int, Outline]:
        """Those that are sure enough to be drawn."""
        skins = {}
        for index in self._guessed:
            skins[index] = self._skin(index, self._image(index), cupped=cupped)
            advance(0)
        outlines = join_outlines(self._scan, skins)
        if outlines:
            self._found["outline_error_mm"] = error_mm = float(np.mean([one.error_mm for one in outlines.values()]))
            self._notes.append(f"The generated outline is expected to be off by about {max(1, error_mm):.0f} mm.")
        if unsure := len(skins) - len(outlines):
            where = f" in {unsure} of {len(skins)} slices" if outlines else ""
            self._notes.append(
                f"The field shows too little of the outline{where}, so nothing was generated outside the field"
                f"{' there' if outlines else ''}."
            )
        return outlines

    def _widen(self, outlines: dict[int, Outline]) -> Extension:
        """The scan in a grid that holds the patient, unless its width was chosen."""
        scan = self._scan
        reaches_mm = [outline.reach_mm(scan) for outline in outlines.values()]
        reach_mm = max([*reaches_mm, self._reference.reach_mm if self._reference else 0])
        needed_mm = width_to_hold(max(reach_mm, scan.field.radius_mm * scan.field.circular)) if reach_mm else 0
        extension = Extension(scan.stack, scan.field, self._settings.fov_mm or needed_mm)
        if reach_mm:
            self._found["fov_mm"] = extension.fov_mm
        if 2 * reach_mm > extension.fov_mm:
            self._notes.append(f"The patient reaches past the chosen {extension.fov_mm:g} mm, and needs {needed_mm:g}.")
        return extension

    def _write(self, extension: Extension, outlines: dict[int, Outline], finished: Advance) -> list[SliceRecord]:
        """Write each chosen slice's inside and outside. `finished` is called with its index."""
        scan = self._scan
        painted: set[int] = set()
        if outlines:
            couch = typical_couch(scan, {index: self._image(index) for index in _spread(list(outlines))}, outlines)
            painter = Painter(scan, extension, outlines, couch)
            painted = (set(self._chosen) - set(self._guessed)) | set(outlines)
        records = []
        changes = []  # for each slice: the sum, the count and the largest of its tissue's changes in HU
        for index in self._chosen:
            image = self._image(index)
            method: SliceMethod | None
            method = "lsr" if index in self._fits else "flatten" if index in self._flattened else None
            misfit_hu = None
            if method:
                known = scan.edge(index).known.cpu().numpy()
                change_hu = abs(extension.write_inside(index, hounsfield(image[0]).cpu().numpy(), known))
                changes.append((change_hu.sum(), change_hu.size, change_hu.max(initial=0)))
            if self._reference and index in self._copied:
                method = "reference"
                extension.write_outside(index, *self._reference.outside(index, extension, image))
            elif index in painted:
                method = "lsr"
                misfit_hu = self._outpainter.misfit_hu(index, image)
                hu = painter.paint(index, image, partial(self._outpainter.sample, index))
                extension.write_outside(index, hu, WHOLLY_GENERATED)
            if method:
                steps = self._outpainter.steps.get(index, 0) if method == "lsr" else 0
                records.append(
                    SliceRecord(index=index, task="truncation", method=method, misfit_hu=misfit_hu, steps=steps)
                )
            finished(index)
        self._report_change(np.array(changes, float).reshape(-1, 3))
        return records

    def _report_change(self, changes: np.ndarray) -> None:
        total_hu, count, _ = changes.sum(0)
        if count:
            mean_hu = float(total_hu / count)
            largest_hu = float(changes[:, 2].max())
            self._found |= {"inside_change_hu": mean_hu, "largest_inside_change_hu": largest_hu}
            self._notes.append(
                f"Removing cupping changed tissue by {mean_hu:.0f} HU on average, {largest_hu:.0f} at most."
            )


def _spread(indices: list[int]) -> list[int]:
    """A few of these slices, evenly spread."""
    return sorted({indices[int((k + 0.5) * len(indices) / SAMPLED_SLICES)] for k in range(SAMPLED_SLICES)})
