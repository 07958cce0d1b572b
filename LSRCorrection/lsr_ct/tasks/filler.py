"""Choose how a scan's missing rays are filled."""

import numpy as np
import torch
from torch import Tensor

from ..pipelines.run import Run, slice_records
from ..record import SliceRecord
from ..settings import TRUNCATION_METHODS
from ..tomo.completion import Completion
from ..tomo.redundancy import TURN
from .measurement import Measurement
from .missing_rays import LearnedCompletion, complete_classically

PATIENT_RADIUS_MM = 256.0
SPARSE_STEP = np.radians(1.0)


class Filler:
    """Decides which rays a full scan would add, and what fills them."""

    def __init__(self, run: Run, measurement: Measurement) -> None:
        self._task = "truncation" if measurement.truncated else "missing-rays"
        reach_mm = (
            max(PATIENT_RADIUS_MM, measurement.radius_mm + 50) if measurement.truncated else measurement.radius_mm
        )
        self.completion = completion = Completion(
            measurement.geometry.rays, reach_mm * measurement.truncated, SPARSE_STEP if run.learned else TURN
        )
        self._method, self._learned, self.searcher = "water-cylinder", None, None
        if completion.rays == measurement.geometry.rays and measurement.measured.all():
            return
        if not run.learned:
            self._method = self._method if run.settings.metal else run.settings.method_for(TRUNCATION_METHODS)
            return
        used = completion.widen(torch.from_numpy(measurement.used)[None])[0].numpy()
        zoom = max(0.6, (reach_mm + 6 * (not measurement.truncated)) / (run.prior.canvas().size_mm[0] / 2))
        learned = LearnedCompletion(
            run, completion.rays, used, max(zoom, 1) if run.paper else zoom, truncated=measurement.truncated
        )
        if measurement.truncated and used.any(1).all() and run.prior.architecture.reads_damage and not run.paper:
            sample = sorted({len(measurement) * sixth // 6 for sixth in (1, 3, 5)})
            if cause := learned.why_not(*map(completion.widen, measurement.read(sample, run.device))):
                run.note(f"The model does not fit this scan ({cause}), so water cylinders extended it.")
                return
        self._learned, self.searcher = learned, learned.searcher

    def fill(self, sinograms: Tensor, measured: Tensor, indices: list[int]) -> tuple[Tensor, list[SliceRecord]]:
        if measured.all():
            return sinograms, []
        if self._learned:
            return self._learned(sinograms, measured, indices, self._task)
        completed = complete_classically(self._method, sinograms, measured, self.completion.rays)
        return completed, slice_records(indices, self._task, self._method)
