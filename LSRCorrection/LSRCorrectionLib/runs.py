"""The module's two kinds of work, each a job with a way into the scene. Nothing here needs Qt."""

from __future__ import annotations

import contextlib
import traceback
from pathlib import Path
from typing import Any

import numpy as np
import slicer
from lsr_ct.errors import LsrError
from lsr_ct.record import Record
from lsr_ct.settings import Settings

from . import nodes, output
from .job import Job
from .nodes import Node


class Run:
    """Work under way. The scene stays as it is until `finish`."""

    job: Job
    source: Node = None

    def finish(self) -> Node:
        """Wait for the worker, put its volume into the scene and return it."""
        with contextlib.closing(self.job):
            self.job.wait()
            try:
                return self._publish(self.job.reply())
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they hold mapped files, which Windows cannot delete
                raise

    def _publish(self, reply: dict[str, Any]) -> Node:
        raise NotImplementedError


class Correction(Run):
    def __init__(self, source: Node, target: Node, settings: Settings, mask: np.ndarray | None = None) -> None:
        voxels = nodes.voxels_of(source)
        check_output(source, target)
        if not (settings.metal or settings.truncation):
            raise LsrError("There is nothing to correct. Choose metal, truncation or both.")
        if not nodes.in_scene(source):
            raise LsrError("The input volume is not in the scene. Add it to the scene first.")
        self.source, self._target = source, target
        self._shape, self._affine = voxels.shape, nodes.affine_of(source)
        request = {"task": "correct", "affine": self._affine.tolist(), "settings": settings.to_dict()}
        self.job = Job(request, input=voxels, mask=mask)

    def _publish(self, reply: dict[str, Any]) -> Node:
        if not nodes.in_scene(self.source) or nodes.voxels_of(self.source).shape != self._shape:
            raise LsrError("The input volume was deleted or resampled during the correction. Run it again.")
        # Placed by whole voxels from where the input lies now, in case a transform was hardened meanwhile.
        shift = np.rint(np.linalg.solve(self._affine, np.array(reply["affine"]))[:3, 3])
        to_ras = nodes.ijk_to_ras(self.source) @ nodes.translation(shift)
        exchange, record = self.job.exchange, Record.from_json(reply["record"])
        target = self._target if nodes.in_scene(self._target) else None
        target = output.write_output(self.source, target, exchange.array("output"), to_ras, record)
        region = exchange.array("region") if exchange.has("region.npy") else None
        output.write_region(target, region, reply["region_corner"])
        return target


class Sample(Run):
    """A generated scan with implants and a truncated field."""

    def __init__(self) -> None:
        self.job = Job({"task": "sample"})

    def _publish(self, reply: dict[str, Any]) -> Node:
        volume = slicer.vtkMRMLScalarVolumeNode()
        volume.SetName(slicer.mrmlScene.GenerateUniqueName("Sample CT"))
        nodes.fill_volume(volume, self.job.exchange.array("output"), nodes.FLIP_RAS_LPS @ np.array(reply["affine"]))
        slicer.mrmlScene.AddNode(volume)
        volume.CreateDefaultDisplayNodes()
        volume.GetDisplayNode().AutoWindowLevelOff()
        volume.GetDisplayNode().SetWindowLevel(700, 50)
        return volume


def check_output(source: Node, target: Node) -> None:
    if target is None:
        return
    if target is source:
        raise LsrError("The output is the input volume, which is never overwritten. Choose another output, or none.")
    if not nodes.is_scalar_volume(target) or not nodes.in_scene(target):
        raise LsrError("The output is not a grey volume in the scene. Choose one, or none to create a new volume.")


def settings_from(values: dict[str, Any]) -> Settings:
    """Settings from what a script has at hand, which may be numpy's numbers or a `Path`."""
    plain = {
        name: str(value) if isinstance(value, Path) else np.asarray(value).tolist() for name, value in values.items()
    }
    return Settings.from_dict(plain)
